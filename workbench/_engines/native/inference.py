"""Inference mode: predictions, and the loss on a split."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.part import Samples
from workbench._engines.loss_rule import LossRule
from workbench._engines.native.objective import Objective, checked_targets, head_before_loss
from workbench._engines.native.parameters import Parameters
from workbench._engines.native.plan import BatchPlan, check_size, tile_bytes
from workbench._engines.native.single.model import FEW, SingleModel, is_exact, is_suited
from workbench._engines.native.tiles import BatchLoader, tile_count
from workbench._engines.protocol import Evaluation, State
from workbench._graph.graph import Graph
from workbench._graph.parameters import checked_parameters
from workbench._graph.store import Floats, Params
from workbench._kernels.layers.batch_packing import UnpackBatch, unpack_batch
from workbench._kernels.runtime.processor import LANES
from workbench._kernels.runtime.program import KernelCall, Program
from workbench._kernels.runtime.threads import thread_count

_MOST_BYTES = 2**28
_CACHED_BYTES = 2**18
_CALLS_BEFORE_PACKING = 4


def batch_for(graph: Graph, samples: int) -> int:
    """The batch size for inference: as many tiles for each thread as its cache holds, and one if memory allows."""
    size = tile_bytes(graph)
    tiles = min(thread_count() * max(1, _CACHED_BYTES // size), _MOST_BYTES // size, tile_count(samples))
    return LANES * max(1, tiles)


def size_class(samples: int) -> tuple[int, int]:
    """A key that is the same for all the numbers of samples that one plan predicts."""
    return min(tile_count(samples), 2 * thread_count()), thread_count()


def _chunks(loader: BatchLoader, source: NDArray[Any], samples: int) -> Iterator[slice]:
    size = loader.steps_at_once(source) * loader.batch
    return (slice(start, min(start + size, samples)) for start in range(0, samples, size))


def _unpack_call(plan: BatchPlan) -> KernelCall:
    arguments = UnpackBatch(
        plan.output.buffer, math.prod(plan.graph.output_shape), plan.batch, plan.loader.counts, None
    )
    return KernelCall(unpack_batch, arguments, plan.tiles)


class Predictor:
    """Runs an inference plan over any number of samples."""

    def __init__(self, plan: BatchPlan) -> None:
        self._shape = plan.graph.output_shape
        self._loader = plan.loader
        self._unpack = _unpack_call(plan)
        plan.emit(self._unpack)
        self._program = Program(plan.take_phases())

    def __call__(self, x: NDArray[Any]) -> Floats:
        out = np.empty((len(x), *self._shape), np.float32)
        try:
            for chunk in _chunks(self._loader, x, len(x)):
                self._unpack.set(out=out[chunk])
                self._program.run(self._loader.load(x, np.arange(chunk.start, chunk.stop, dtype=np.int64)))
        finally:
            self._unpack.set(out=None)
            self._loader.release()
        return out


class Evaluator:
    """Computes the loss on a split, and the outputs too if they are wanted."""

    def __init__(
        self, parameters: Parameters, targets: NDArray[Any], loss: LossRule, batch: int, with_outputs: bool
    ) -> None:
        self._graph = parameters.graph
        self._loss = loss.for_validation()
        self._loader = BatchLoader(parameters.graph.input_shape, batch)
        self._head = head_before_loss(self._graph, targets)
        plan = BatchPlan(parameters, self._loader, training=False, head=self._head)
        self._objective = Objective(plan, targets, self._loss)
        self._unpack = None
        if with_outputs:
            self._unpack = _unpack_call(plan)
            plan.phases[-1].append(self._unpack)
        self._program = Program(plan.take_phases())

    def __call__(self, samples: Samples) -> Evaluation:
        targets = checked_targets(samples.targets, self._graph)
        by_tile = []
        outputs = np.empty((len(samples) if self._unpack else 0, *self._graph.output_shape), np.float32)
        for chunk in _chunks(self._loader, samples.source, len(samples)):
            self._objective.load(targets, np.arange(chunk.start, chunk.stop, dtype=np.int64))
            if self._unpack:
                self._unpack.set(out=outputs[chunk])
            self._program.run(self._loader.load(samples.source, samples.rows[chunk]))
            by_tile.append(self._objective.sums.ravel()[: tile_count(chunk.stop - chunk.start)].copy())
        with np.errstate(invalid="ignore", over="ignore"):
            # Summed tile by tile, so the batch, which depends on the threads, changes no bit.
            loss = np.concatenate(by_tile).cumsum()[-1] / (self._loss.total_weight(targets) or 1)
            predictions = 1 / (1 + np.exp(-outputs.astype(np.float64))) if self._head else outputs
        return Evaluation(float(loss), predictions if self._unpack else None)


def evaluate(graph: Graph, params: Params, samples: Samples, loss: LossRule) -> Evaluation:
    batch = batch_for(graph, len(samples))
    check_size(graph, batch, training=False)
    return Evaluator(Parameters(graph, State(params)), samples.targets, loss, batch, True)(samples)


def observe(
    graph: Graph, params: Params, x: NDArray[Any], names: Collection[str] | None = None
) -> Iterator[dict[str, Floats]]:
    """Those nodes' outputs, or all, in inference mode, a few samples at a time."""
    batch = batch_for(graph, len(x))
    check_size(graph, batch, training=True)
    loader = BatchLoader(graph.input_shape, batch)
    return outputs_in(BatchPlan(Parameters(graph, State(params)), loader, training=False, inspect=True), x, names)


def outputs_in(plan: BatchPlan, x: NDArray[Any], names: Collection[str] | None = None) -> Iterator[dict[str, Floats]]:
    """Run a plan that has `inspect` over x, and yield those nodes' outputs, or all, for each batch."""
    program = Program(plan.take_phases())
    graph = plan.graph
    batch = plan.batch
    for start in range(0, len(x), batch):
        rows = np.arange(start, min(start + batch, len(x)), dtype=np.int64)
        program.run(plan.loader.load(x, rows))
        yield {name: plan.outputs[name].read(len(rows), graph[name].output_shape) for name in names or plan.outputs}


class Inference:
    """Predicts with the stores as they now are, and packs them anew only when a mask has changed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._parameters: Parameters | None = None
        self._predictors: dict[tuple[int, int], Predictor] = {}
        self._last_stores: list[bytearray] = []
        self._repeats = 0
        self._single: SingleModel | None = None

    def _single_model(self, params: Params) -> SingleModel | None:
        """The model packed for one sample, or None. Packing is slow, so it waits for a few calls with equal stores."""
        arrays = (params[node.name][key] for node in self._graph.nodes for key in node.parameter_shapes)
        stores = [np.ascontiguousarray(array).data for array in arrays]
        if self._last_stores != stores:  # A bytearray compares itself with any buffer, and copies nothing.
            self._last_stores = [*map(bytearray, stores)]
            self._repeats = 0
            self._single = None
        self._repeats += 1
        if self._repeats == _CALLS_BEFORE_PACKING and is_exact(self._graph):
            checked = checked_parameters(self._graph, params)
            self._single = SingleModel(self._graph, checked) if is_suited(self._graph, checked) else None
        return self._single

    def predict(self, params: Params, x: NDArray[Any]) -> Floats:
        if len(x) <= FEW and (model := self._single_model(params)) is not None:
            return model.few(x)
        key = size_class(len(x))
        if key not in self._predictors:
            check_size(self._graph, batch_for(self._graph, len(x)), training=False)
        if self._parameters is None or not self._parameters.reload(params):
            self._predictors.clear()
            self._parameters = Parameters(self._graph, State(params))
        if key not in self._predictors:
            loader = BatchLoader(self._graph.input_shape, batch_for(self._graph, len(x)))
            self._predictors[key] = Predictor(BatchPlan(self._parameters, loader, training=False))
        return self._predictors[key](x)
