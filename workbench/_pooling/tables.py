"""A pool's windows as lists of flat positions, which is all that its kernels know of rank, stride and padding."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._forking import cached_property
from workbench._graph.windows import OUTSIDE, Axis, table_size, window_members, window_volumes
from workbench._memory import check_fits

_BYTES_PER_MEMBER = 48
_LARGEST_INDEX = 2**31 - 1
_LONGEST_SUM = 256
_PIECE = 64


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
        counts, volumes = inside.sum(axis=1), window_volumes(axes, count_padding=count_padding)
        weights = np.repeat((1 / volumes).astype(np.float32), counts)
        self.windows = Links(_starts(counts), table[inside].astype(np.int32), weights)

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
