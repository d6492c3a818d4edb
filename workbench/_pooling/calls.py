"""A pool's windows as lists of flat positions, and the kernel calls that read them."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._forking import cached_property
from workbench._graph.shapes import OUTSIDE, Axis, table_size, window_members, window_weights
from workbench._kernels.pooling.pool import SUMS, Pooling, Variant, pooling_kernel
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.program import KernelCall
from workbench._memory import check_fits

_BYTES_PER_MEMBER = 48
_LARGEST_INDEX = 2**31 - 1
_LONGEST_SUM = 256
_STAGE_TERMS = 64


class WindowTable(NamedTuple):
    """Windows in CSR form. Position p reads `members[starts[p] : starts[p + 1]]`, which ascend, each with a weight."""

    starts: NDArray[np.int64]
    members: NDArray[np.int32]
    weights: NDArray[np.float32]


def starts_of(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """The start of each run of those lengths, and the end of the last."""
    return np.concatenate([[0], np.cumsum(counts)], dtype=np.int64)


def in_stages(links: WindowTable) -> list[WindowTable]:
    """Split long windows into stages of short ones. Each stage is applied to the result of the one before.

    Equal terms all round the same way, so one float32 sum over a plain background drifts in proportion to its length.
    """
    counts = np.diff(links.starts)
    if counts.max() <= _LONGEST_SUM:
        return [links]
    pieces = -(-counts // _STAGE_TERMS)
    starts = starts_of(pieces)
    numbers = np.arange(starts[-1])
    piece_starts = np.repeat(links.starts[:-1] - _STAGE_TERMS * starts[:-1], pieces) + _STAGE_TERMS * numbers
    totals = WindowTable(starts, numbers.astype(np.int32), np.ones(len(numbers), np.float32))
    return [links._replace(starts=np.append(piece_starts, links.starts[-1])), *in_stages(totals)]


class PoolTables:
    """The windows of one pool on inputs of one size."""

    def __init__(self, axes: tuple[Axis, ...], count_padding: bool) -> None:
        self.input_axes = tuple(axis.size for axis in axes)
        self.output_axes = tuple(axis.outputs for axis in axes)
        if max(math.prod(self.input_axes), math.prod(self.output_axes)) > _LARGEST_INDEX:
            raise ValueError(f"the input ({self.input_axes}) and output ({self.output_axes}) must fit int32 indices")
        check_fits(_BYTES_PER_MEMBER * table_size(axes), "the table of pooling windows")
        table = window_members(axes)
        inside = table != OUTSIDE
        weights = np.broadcast_to(window_weights(axes, count_padding=count_padding).astype(np.float32), table.shape)
        self.windows = WindowTable(starts_of(inside.sum(axis=1)), table[inside].astype(np.int32), weights[inside])

    @cached_property
    def readers(self) -> WindowTable:
        """The windows that hold each input position, with which a backward pass writes each gradient once."""
        starts, members, weights = self.windows
        owners = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
        order = np.argsort(members, kind="stable")
        counts = np.bincount(members, minlength=math.prod(self.input_axes))
        return WindowTable(starts_of(counts), owners[order], weights[order])


@lru_cache(maxsize=16)
def pool_tables(axes: tuple[Axis, ...], *, count_padding: bool) -> PoolTables:
    return PoolTables(axes, count_padding)


class Part(NamedTuple):
    """The positions of a table that one variant of the kernel computes."""

    links: WindowTable
    variant: Variant
    targets: NDArray[np.int32] | None = None
    """The first pixel that each of its positions writes, or None if it has all the positions."""


def pooling_calls(
    operation: int,
    links: WindowTable,
    items: int,
    width: int,
    choose_parts: Callable[[WindowTable], list[Part]],
    **fields: Any,
) -> list[list[KernelCall]]:
    """A pool's calls, by phase. The first reads `x`, and the last writes `out`. Only long sums need several."""
    *earlier, last = in_stages(links) if operation == SUMS else [links]
    phases = []
    for stage in earlier:
        positions = len(stage.starts) - 1
        check_fits(4 * items * positions * width, "the partial sums of these pooling windows")
        partial_sums = Scratch(items * positions * width)
        stage_fields = fields | {"out": partial_sums, "pixels": positions}
        phases.append([_call(operation, part, items, width, stage_fields) for part in choose_parts(stage)])
        fields |= {"x": partial_sums, "x_positions": positions}
    fields |= {"pixels": len(last.starts) - 1}
    phases.append([_call(operation, part, items, width, fields) for part in choose_parts(last)])
    return phases


def _call(operation: int, part: Part, items: int, width: int, fields: dict[str, Any]) -> KernelCall:
    links, variant, targets = part
    positions = len(part.links.starts) - 1
    arguments = Pooling(items=items, width=width, out_positions=positions, targets=targets, **links._asdict(), **fields)
    return KernelCall.split(
        pooling_kernel(operation, variant), arguments, cycles=items * cycles_of(part, width), most=items * positions
    )


def cycles_of(part: Part, width: int) -> float:
    """An estimate of the cycles that a part takes for one item."""
    variant = part.variant
    vectors = -(-width // variant.lanes)
    cycles_per_vector = max(variant.read, variant.lanes * variant.block) / 4 + 4
    return (len(part.links.members) + len(part.links.starts)) * (vectors * cycles_per_vector)
