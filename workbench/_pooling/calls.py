"""A pool's windows as lists of flat positions, and the kernel calls that suit them. No choice here changes a result."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._forking import cached_property
from workbench._graph.shapes import OUTSIDE, Axis, table_size, window_members, window_weights
from workbench._kernels.buffers import Scratch
from workbench._kernels.pool import ROUTES, SUMS, WIDEST, Form, Pooling, pooling_kernel
from workbench._kernels.program import Call
from workbench._memory import check_fits

_BYTES_PER_MEMBER = 48
_LARGEST_INDEX = 2**31 - 1
_LONGEST_SUM = 256
_PIECE = 64
_NARROW = 4
_MOST_WRITTEN, _MOST_READ = 32, 48
"""Floats of a block that AVX2's registers hold."""
_WORTH_A_KERNEL = 2**16
"""Floats read. Each form of block is compiled on first use, which a small array would never repay."""


class Links(NamedTuple):
    """Position p draws on `members[starts[p] : starts[p + 1]]`, which ascend, each with its weight in a mean."""

    starts: NDArray[np.int64]
    members: NDArray[np.int32]
    weights: NDArray[np.float32]


def _starts(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(counts)], dtype=np.int64)


def in_stages(links: Links) -> list[Links]:
    """Tables that, each applied to the result of the one before, give the sums of `links` without a long one.

    Equal terms all round the same way, so one float32 sum over a plain background drifts in proportion to its length.
    """
    counts = np.diff(links.starts)
    if counts.max() <= _LONGEST_SUM:
        return [links]
    pieces = -(-counts // _PIECE)
    starts = _starts(pieces)
    numbers = np.arange(starts[-1])
    piece_starts = np.repeat(links.starts[:-1] - _PIECE * starts[:-1], pieces) + _PIECE * numbers
    totals = Links(starts, numbers.astype(np.int32), np.ones(len(numbers), np.float32))
    return [links._replace(starts=np.append(piece_starts, links.starts[-1])), *in_stages(totals)]


class PoolTables:
    def __init__(self, axes: tuple[Axis, ...], count_padding: bool) -> None:
        self.input_axes = tuple(axis.size for axis in axes)
        self.output_axes = tuple(axis.outputs for axis in axes)
        if max(math.prod(self.input_axes), math.prod(self.output_axes)) > _LARGEST_INDEX:
            raise ValueError(f"the input ({self.input_axes}) and output ({self.output_axes}) must fit int32 indices")
        check_fits(_BYTES_PER_MEMBER * table_size(axes), "the table of pooling windows")
        table = window_members(axes)
        inside = table != OUTSIDE
        weights = np.broadcast_to(window_weights(axes, count_padding=count_padding).astype(np.float32), table.shape)
        self.windows = Links(_starts(inside.sum(axis=1)), table[inside].astype(np.int32), weights[inside])

    @cached_property
    def readers(self) -> Links:
        """The windows that hold each input position. With it a backward pass writes each gradient once."""
        starts, members, weights = self.windows
        owners = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
        order = np.argsort(members, kind="stable")
        counts = np.bincount(members, minlength=math.prod(self.input_axes))
        return Links(_starts(counts), owners[order], weights[order])


@lru_cache(maxsize=16)
def pool_tables(axes: tuple[Axis, ...], *, count_padding: bool) -> PoolTables:
    return PoolTables(axes, count_padding)


def pooling_calls(
    work: int, links: Links, items: int, width: int, fit: Callable[[Links], tuple[Links, Form]], **fields: Any
) -> list[Call]:
    """Calls to run one after another: the first reads `x`, and the last writes `out`. Only long sums need several."""
    *earlier, last = in_stages(links) if work == SUMS else [links]
    calls = []
    for stage in earlier:
        positions = len(stage.starts) - 1
        check_fits(4 * items * positions * width, "the partial sums of these pooling windows")
        partial = Scratch(items * positions * width)
        calls.append(_call(work, *fit(stage), items, width, fields | {"out": partial}))
        fields |= {"x": partial, "x_positions": positions}
    return [*calls, _call(work, *fit(last), items, width, fields)]


def _call(work: int, links: Links, form: Form, items: int, width: int, fields: dict[str, Any]) -> Call:
    positions = len(links.starts) - 1
    arguments = Pooling(items=items, width=width, out_positions=positions, **links._asdict(), **fields)
    cycles = items * (len(links.members) + positions) * (width * form.block / 4 + 4)
    return Call.split(pooling_kernel(work, form), arguments, cycles=cycles, most=items * positions)


def tile_form(work: int) -> Form:
    """One form for every model, so that a new one compiles nothing. Only sums have registers for the widest."""
    return Form(WIDEST if work == SUMS else WIDEST // 2)


def plain_form(work: int, links: Links, width: int) -> tuple[Links, Form]:
    """One pixel at a time."""
    if width <= _NARROW:
        return links, Form(width, whole=True)
    sizes = [size for size in (WIDEST, WIDEST // 2, 16, 8, _NARROW) if size <= min(width, tile_form(work).lanes)]
    if work == ROUTES:
        sizes.sort(key=lambda size: width % size != 0)
    return links, Form(sizes[0], whole=sizes[0] == width)


def fitted_form(work: int, links: Links, items: int, width: int) -> tuple[Links, Form]:
    """The quickest form for plain arrays, and the table as that form reads it."""
    if (
        width <= _NARROW
        and items * len(links.members) * width >= _WORTH_A_KERNEL
        and np.ptp(np.diff(links.starts)) == 0
    ):
        for block in range(_MOST_WRITTEN // width, 1, -1):
            if found := _in_blocks(links, width, block):
                return found
    return plain_form(work, links, width)


def suits_routes(form: Form, width: int) -> bool:
    """Vectors that overlap would count a routed gradient twice, and with few lanes scattering is quicker."""
    return width % form.lanes == 0 and form.lanes * form.block >= 8


def _in_blocks(links: Links, width: int, block: int) -> tuple[Links, Form] | None:
    """Where every block of positions is its first one, shifted in the same way. All have equally many members."""
    blocks, rest = divmod(len(links.starts) - 1, block)
    if rest:
        return None
    members, weights = links.members.reshape(blocks, block, -1), links.weights.reshape(blocks, block, -1)
    shifts = members[0, :, 0] - members[0, 0, 0]
    repeat = int(np.count_nonzero(shifts == 0))
    form = Form(width, True, block, int(shifts[repeat]) if repeat < block else 1, repeat)
    if form.stride < 1 or form.read > _MOST_READ:
        return None
    pattern = np.arange(block)[:, None] // repeat * form.stride
    if (members != members[:, :1] + pattern).any() or (weights != weights[:, :1]).any():
        return None
    return Links(links.starts[: blocks + 1], members[:, 0].flatten(), weights[:, 0].flatten()), form
