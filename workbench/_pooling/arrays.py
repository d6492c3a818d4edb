"""Pooling of plain channels-last arrays, on the kernels that the layers use."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._forking import Lock
from workbench._graph.shapes import Shape
from workbench._graph.store import Floats
from workbench._kernels.pooling import pool
from workbench._kernels.pooling.unpool import scatter_to_maxima
from workbench._kernels.runtime.buffers import empty
from workbench._kernels.runtime.program import KernelCall, Phase, Program
from workbench._memory import check_fits
from workbench._pooling.calls import PoolTables, pooling_calls
from workbench._pooling.variants import fastest_parts

_SCATTER = -1
"""A further operation beside the pooling kernel's: a max pool's gradient by `scatter_to_maxima`."""
_CYCLES_PER_SCATTER = 6
_CACHED_FLOATS = 3 * 2**19
_FEW_READS = 2.5
_ARGMAX_CHECK_COST = 1.4
"""How much longer it takes to check a window's argmax than to add up a member."""


def as_floats(name: str, values: ArrayLike) -> Floats:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} (of dtype {array.dtype}) must hold real numbers")
    return np.asarray(array, np.float32, order="C")


class ArrayPool:
    """One pool on arrays of one shape. It keeps its programs, which take longer to build than to run on a megabyte."""

    def __init__(self, tables: PoolTables, input_shape: Shape) -> None:
        self._tables = tables
        self.input_shape = input_shape
        self.output_shape = (input_shape[0], *tables.output_axes, input_shape[-1])
        check_fits(4 * max(math.prod(self.input_shape), 2 * math.prod(self.output_shape)), "pooling this batch")
        self._programs: dict[tuple[int, bool], tuple[list[list[KernelCall]], Program]] = {}
        self._lock = Lock()

    def _phases(self, operation: int, backward: bool) -> list[list[KernelCall]]:
        items, *axes, width = self.output_shape if backward else self.input_shape
        fields: dict[str, Any] = {"x": None, "out": None, "x_positions": math.prod(axes)}
        scatter_cycles = _CYCLES_PER_SCATTER * math.prod(self.output_shape) + math.prod(self.input_shape) / 2
        if operation != _SCATTER:
            links = self._tables.readers if backward else self._tables.windows
            is_read_once = len(links.members) < _FEW_READS * math.prod(axes)
            fields["uncached"] = is_read_once and items * math.prod(axes) * width > _CACHED_FLOATS
            choose_parts = partial(fastest_parts, operation, items=items, width=width)
            phases = pooling_calls(operation, links, items, width, choose_parts, **fields)
            # Where windows overlap much, each input has many to check, and scattering is quicker.
            gather_cycles = _ARGMAX_CHECK_COST * sum(call.cycles for call in phases[0])
            if operation != pool.MAX_GRADIENT or gather_cycles < scatter_cycles:
                return phases
        arguments = pool.Pooling(out_positions=math.prod(self._tables.input_axes), items=items, width=width, **fields)
        return [[KernelCall.split(scatter_to_maxima, arguments, cycles=scatter_cycles, most=items)]]

    def _run(self, operation: int, *, backward: bool = False, **arrays: NDArray[Any]) -> Floats:
        out = empty(*self.input_shape if backward else self.output_shape)
        with self._lock:
            if (operation, backward) not in self._programs:
                phases = self._phases(operation, backward)
                self._programs[operation, backward] = phases, Program([*map(Phase, phases)])
            phases, program = self._programs[operation, backward]
            for call in phases[0]:
                call.lend(arrays)
            for call in phases[-1]:
                call.lend({"out": out})
            program.run()
        return out

    def means(self, x: Floats) -> Floats:
        return self._run(pool.SUMS, x=x)

    def spread(self, grad: Floats) -> Floats:
        """The gradient of `means`, given that of its output."""
        return self._run(pool.SUMS, backward=True, x=grad)

    def maxima(self, x: Floats) -> Floats:
        return self._run(pool.MAXIMA, x=x)

    def maxima_and_indices(self, x: Floats) -> tuple[Floats, NDArray[np.int32]]:
        indices = empty(*self.output_shape, dtype=np.int32)
        return self._run(pool.MAXIMA_AND_INDICES, x=x, indices=indices), indices

    def route_to_maxima(self, grad: Floats, indices: ArrayLike) -> Floats:
        """The gradient of `maxima`, given that of its output and each window's argmax."""
        indices = np.asarray(indices)
        if indices.dtype.kind not in "iu":
            raise TypeError(f"indices (of dtype {indices.dtype}) must be integers")
        if indices.shape != grad.shape:
            raise ValueError(f"indices (shape {indices.shape}) must have the output's shape, {grad.shape}")
        if indices.dtype != np.int32:
            self._check_range(indices)
        int32_indices = np.asarray(indices, np.int32, order="C")
        # The quick kernel misses an index outside its own window, which PyTorch accepts.
        for operation in (pool.MAX_GRADIENT, _SCATTER):
            routed = np.zeros(1, np.int64)
            out = self._run(operation, backward=True, x=grad, indices=int32_indices, routed=routed)
            if routed[0] == grad.size:
                break
            self._check_range(indices)
        return out

    def _check_range(self, indices: NDArray[Any]) -> None:
        last = math.prod(self._tables.input_axes) - 1
        outside = indices[(indices < 0) | (indices > last)]
        if outside.size:
            raise ValueError(f"indices (such as {outside[0]}) must be from 0 to {last}, the input's last position")
