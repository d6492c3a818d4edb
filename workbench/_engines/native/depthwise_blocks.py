"""Cuts the positions of a depthwise convolution into blocks, and lists the rows that each block reads."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.geometry import ConvGeometry
from workbench._graph.shapes import OUTSIDE, SpreadingAxis, round_up
from workbench._graph.store import Ints
from workbench._kernels.depthwise.products import BLOCK, LINK_BYTES, LINK_ROWS, LINK_TAPS, TAP_BYTES
from workbench._kernels.depthwise.turns import TAPS, ZEROS
from workbench._kernels.runtime.processor import ROW_BYTES


class Blocks(NamedTuple):
    """The tables of one direction, as `Depthwise` describes them."""

    table: NDArray[np.int32]
    links: NDArray[np.int32]
    tap_places: NDArray[np.int32]
    spacing: int
    ring: int
    ring_rows: int
    reads_before_writing: bool
    """Whether the ring has taken the row of each position before that position's block is written."""


def _cut(positions: int, period: int, spacing: int) -> tuple[Ints, Ints]:
    """The first position and the size of each block. They are balanced, and none crosses a multiple of `period`."""
    firsts = []
    sizes = []
    for phase in range(min(spacing, period)):
        members = len(range(phase, period, spacing))
        blocks = -(-members // BLOCK)
        bounds = members * np.arange(blocks + 1) // blocks
        firsts.append(phase + spacing * bounds[:-1])
        sizes.append(np.diff(bounds))
    in_period = np.concatenate(firsts)
    order = in_period.argsort()
    starts = np.arange(0, positions, period)
    return np.add.outer(starts, in_period[order]).ravel(), np.tile(np.concatenate(sizes)[order], len(starts))


def _linked_taps(geometry: ConvGeometry, along: int, *, backward: bool, in_order: bool) -> tuple[Ints, Ints]:
    """An order of the taps, and where each link begins in it. In a link, a tap reads one row on from the one before."""
    axis = geometry.axes[along]
    taps = np.arange(geometry.taps)
    step = math.prod(later.kernel for later in geometry.axes[along + 1 :])
    # Taps slide into each other if they are whole strides apart along the axis. `runs` has the first of such a set.
    runs = taps - taps // step % axis.kernel // axis.stride * axis.stride * step
    order = np.lexsort((-taps if backward else taps, runs))
    if axis.dilation > 1 or isinstance(axis, SpreadingAxis) or (in_order and (order != taps).any()):
        return taps, taps
    return order, np.flatnonzero((taps - runs[order].searchsorted(runs[order])) % LINK_TAPS == 0)


@lru_cache(maxsize=64)
def blocks_of(geometry: ConvGeometry, *, backward: bool, in_order: bool) -> Blocks:
    """The blocks and their links, with a ring that is just long enough to keep each row until its last reader.

    With `in_order`, each sum adds its taps in their own order, as the kernels for one sample do.
    """
    lengths = [axis.size if backward else axis.outputs for axis in geometry.axes]
    # On the finer side of a stride, only the positions of one phase have the same taps.
    phases = [axis.stride if backward != isinstance(axis, SpreadingAxis) else 1 for axis in geometry.axes]
    # Blocks lie along the last axis that is long enough to fill them.
    along = max(reversed(range(len(lengths))), key=lambda axis: min(lengths[axis] // phases[axis], BLOCK - 1))
    spacing = phases[along] * math.prod(lengths[along + 1 :])
    firsts, sizes = _cut(math.prod(lengths), math.prod(lengths[along:]), spacing)

    order, first_taps = _linked_taps(geometry, along, backward=backward, in_order=in_order)
    tap_counts = np.diff(first_taps, append=geometry.taps)
    sources = (geometry.backward if backward else geometry.forward).positions[:, order]
    # A link's rows are those under its first tap, and then those under the further taps of the block's last position.
    members = np.minimum(np.arange(LINK_ROWS), sizes[:, None, None] - 1)
    further = np.arange(LINK_ROWS) - members
    is_read = further < tap_counts[:, None]
    rows = sources[firsts[:, None, None] + spacing * members, first_taps[:, None] + further * is_read]
    rows = np.where(is_read, rows, OUTSIDE)

    needed = np.maximum.accumulate(rows.max(axis=(1, 2)) + 1)
    if backward:
        needed[-1] = geometry.output_positions  # The bias has a gradient even from outputs that read only padding.
    is_inside = rows != OUTSIDE
    ring_rows = 1 << int((needed[:, None, None] - rows)[is_inside].max(initial=1) - 1).bit_length()
    ring = round_up(TAPS + geometry.taps * TAP_BYTES, ROW_BYTES)
    offsets = np.where(is_inside, ring + rows % ring_rows * ROW_BYTES, ZEROS)

    block, link = np.nonzero(is_inside.any(axis=2))
    links = np.column_stack([TAPS + first_taps[link] * TAP_BYTES, offsets[block, link]])
    bounds = block.searchsorted(np.arange(len(firsts) + 1)) * LINK_BYTES
    table = np.column_stack([firsts, sizes, bounds[:-1], bounds[1:], np.append(0, needed[:-1]), needed])
    reads_before_writing = bool((needed > firsts + spacing * (sizes - 1)).all())
    places = order.argsort()
    tap_places = np.column_stack([TAPS + places * TAP_BYTES, places - np.repeat(first_taps, tap_counts)[places]])
    table, links, tap_places = (part.astype(np.int32) for part in (table, links, tap_places))
    return Blocks(table, links, tap_places, spacing, ring, ring_rows, reads_before_writing)
