"""A network's parameters, fixed and packed for one sample at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.single import rules, weighted
from workbench._engines.native.single.plan import SINGLE, SamplePlan, Values
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Floats, Params
from workbench._kernels.layers import single
from workbench._kernels.runtime.program import KernelCall, Phase, Program
from workbench._ops.linear import Dense

__all__ = ["FEW", "SingleModel", "is_exact", "is_suited", "rules", "weighted"]  # Importing those registers the rules.

FEW = 8
"""The most samples to predict one by one. With more, a tile may be quicker."""
_MOST_VALUES = 2**24


def _terms(node: Node) -> int:
    return node.weight_count // node.output_shape[-1]


def is_exact(graph: Graph) -> bool:
    """Whether one sample gives the same bits as a tile. Tiles split long sums differently."""
    return all(_terms(node) <= single.MOST_TERMS for node in graph.weighted)


def is_suited(graph: Graph, params: Params) -> bool:
    """Whether to predict one by one. Skipping zeros would hide a NaN weight, and a huge image's tables are slow."""
    copied = sum(node.positions * _terms(node) for node in graph.weighted)
    return (
        math.prod(graph.input_shape) + graph.output_count <= _MOST_VALUES
        and copied <= 8 * _MOST_VALUES
        and all(isinstance(node.op, Dense) or _terms(node) <= single.MOST_TERMS for node in graph.weighted)
        and all(np.isfinite(params[node.name][Buffer.WEIGHTS]).all() for node in graph.weighted)
    )


class _Worker:
    """The buffers and the programs of one caller."""

    def __init__(self, graph: Graph, plan: SamplePlan) -> None:
        def lowered(node: Node, inputs: list[Values]) -> Values:
            is_shared = any(len(graph.readers[earlier.name]) > 1 for earlier in node.inputs)
            return SINGLE.apply(node, plan, *(Values(x.array) if is_shared else x for x in inputs))

        size = math.prod(graph.input_shape)
        floats = plan.buffer(graph.input_shape)
        output = graph.propagate(Values(floats), lowered)[graph.output.name].array
        self.output = output[: math.prod(graph.output_shape)].reshape(1, *graph.output_shape)
        flags = np.zeros(1, np.int32)
        self.flags = flags.data
        as_bytes = np.zeros(size, np.uint8)
        input_calls = (
            (floats[:size], KernelCall(single.check_finite, single.Finite(size, floats, flags))),
            (as_bytes, KernelCall(single.from_bytes, single.Bytes(size, as_bytes, floats, flags))),
        )
        self.by_dtype: dict[np.dtype[Any], tuple[NDArray[Any], Callable[[], None]]] = {}
        """For each type of input: the array to copy a sample into, and the function that predicts from it."""
        for array, input_call in input_calls:
            program = Program([Phase([call]) for call in (input_call, *plan.calls)])
            self.by_dtype[array.dtype] = array.reshape(1, *graph.input_shape), program.single_threaded()


class SingleModel:
    """Predicts one sample at a time, from any number of threads. `params` must be checked, and not shared."""

    def __init__(self, graph: Graph, params: Params) -> None:
        self._graph = graph
        self._params = params
        self._tables = dict[str, Any]()
        self._idle = [self._new_worker()]

    def _new_worker(self) -> _Worker:
        return _Worker(self._graph, SamplePlan(self._params, self._tables))

    def one(self, x: NDArray[Any], refused: int = single.NOT_FINITE) -> Floats | None:
        """The output for a batch of one sample in float32 or uint8, or None if it raises a flag in `refused`."""
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = self._new_worker()
        input_array, run = worker.by_dtype[x.dtype]
        input_array[...] = x
        run()
        output = None if worker.flags[0] & refused else worker.output.copy()
        self._idle.append(worker)
        return output

    def few(self, x: NDArray[Any]) -> Floats:
        """The outputs for a few samples, which must have been checked."""
        ready = x if x.dtype == np.uint8 else x.astype(np.float32, copy=False)
        return np.concatenate([self.one(ready[index : index + 1]) for index in range(len(x))])
