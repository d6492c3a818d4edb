"""The calls that carry one sample through a network, and the arrays between them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench._graph.graph import Rules
from workbench._graph.shapes import OUTSIDE, Shape, round_up
from workbench._graph.store import Floats, Ints, Params
from workbench._kernels.layers import single, single_conv
from workbench._kernels.runtime.buffers import zeros
from workbench._kernels.runtime.jit import Kernel
from workbench._kernels.runtime.processor import LANES
from workbench._kernels.runtime.program import KernelCall

VECTOR_FLOATS = 16
"""The floats in the widest vector of a kernel for one sample."""


class Values(NamedTuple):
    """A layer's output for one sample. The hook fuses a ReLU into the kernel that writes it."""

    array: Floats
    fuse_relu: Callable[[], None] | None = None


SINGLE = Rules[Values]("one-sample")
"""The rules for one sample. A rule takes (op, node, plan, *inputs)."""


class SamplePlan:
    """The kernel calls for one sample. `tables` holds each layer's packed weights, and plans may share it."""

    def __init__(self, params: Params, tables: dict[str, Any]) -> None:
        self.params = params
        self.tables = tables
        self.calls: list[KernelCall] = []

    def buffer(self, shape: Shape) -> Floats:
        """A new array for that shape, with the padding that kernels may write beyond its end."""
        spare_pixels = single_conv.PIXELS if len(shape) > 1 else 0
        return zeros(round_up(math.prod(shape) + spare_pixels * shape[-1], LANES) + single_conv.PAIR)

    def emit(self, kernel: Kernel[Any], arguments: Any) -> Values:
        call = KernelCall(kernel, arguments)
        self.calls.append(call)
        return Values(arguments.out, (lambda: call.set(fuse_relu=True)) if "fuse_relu" in arguments._fields else None)

    def copy(self, x: Floats, sources: Ints, out: Floats) -> Floats:
        """Emit a copy in which each element of `out` gets the value of x at its source, unless that is OUTSIDE."""
        targets = np.flatnonzero(sources != OUTSIDE)
        origins = sources.ravel()[targets]
        firsts = np.flatnonzero((np.diff(targets, prepend=-2) != 1) | (np.diff(origins, prepend=-2) != 1))
        runs = np.column_stack([targets[firsts], origins[firsts], np.diff(firsts, append=len(targets))])
        return self.emit(single.copy_runs, single.Runs(len(runs), runs.astype(np.int32), x, out)).array

    def gathered(self, x: Floats, sources: Ints) -> Floats:
        """A new array in the shape of `sources`, with zeros for OUTSIDE."""
        return self.copy(x, sources, self.buffer(sources.shape))


def positions_in(shape: Shape) -> Ints:
    return np.arange(math.prod(shape)).reshape(shape)
