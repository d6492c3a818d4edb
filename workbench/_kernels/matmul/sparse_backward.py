"""Both gradients of a sparse convolution in one loop.

A sparse product waits for its rows to come from the second-level cache. Each row of the output's gradient that a weight
reads serves both gradients, so fetching it once saves a third of the time.
"""

from typing import NamedTuple

from workbench._kernels.layers.rows import add_to, clear, prefetch_ahead, sites_of
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, opaque, split_range
from workbench._kernels.runtime.processor import REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import computed_here, reduce_sum
from workbench._kernels.simd.vectors import FourVectors, Vector, full, load, multiply_add, store, where

_QUARTER = 16
_QUARTER_BYTES = 4 * _QUARTER
_SUM_BYTES = 4 * REGISTER


@inlined
def _both_products(dy: int, weight: float, x: int, first_of_x: Vector, dx: FourVectors, sums: int) -> FourVectors:
    """Add one weight's share to a row of the input's gradient, and that row's share to the weight's sums.

    A row is handled in quarters, so that LLVM holds only one of dy in registers.
    """
    values = load(dy, _QUARTER)
    a = computed_here(multiply_add(weight, values, dx[0]))
    products = first_of_x * values
    values = load(dy + _QUARTER_BYTES, _QUARTER)
    b = computed_here(multiply_add(weight, values, dx[1]))
    products = multiply_add(load(x + _QUARTER_BYTES, _QUARTER), values, products)
    values = load(dy + 2 * _QUARTER_BYTES, _QUARTER)
    c = computed_here(multiply_add(weight, values, dx[2]))
    products = multiply_add(load(x + 2 * _QUARTER_BYTES, _QUARTER), values, products)
    values = load(dy + 3 * _QUARTER_BYTES, _QUARTER)
    d = computed_here(multiply_add(weight, values, dx[3]))
    add_to(sums, multiply_add(load(x + 3 * _QUARTER_BYTES, _QUARTER), values, products))
    return a, b, c, d


@inlined
def _zero_quarters() -> FourVectors:
    zero = full(0.0, _QUARTER)
    return zero, zero, zero, zero


@inlined
def _load_quarters(row: int) -> FourVectors:
    first_half = load(row, _QUARTER), load(row + _QUARTER_BYTES, _QUARTER)
    return (*first_half, load(row + 2 * _QUARTER_BYTES, _QUARTER), load(row + 3 * _QUARTER_BYTES, _QUARTER))


@inlined
def _store_quarters(row: int, quarters: FourVectors) -> None:
    for index in range(4):
        store(row + index * _QUARTER_BYTES, quarters[index])


class SparseBackward(NamedTuple):
    """The arguments of `sparse_backward`. Its sites are the input's, and its matrix is transposed, as in `Matmul`."""

    x: Address
    dx: Address
    channels: int
    indirection: Address
    taps: int
    values: Address
    tap_of: Address
    offset_of: Address
    starts: Address
    panel_ranges: Address
    positions: int
    sums: Address  # (shard, entry, REGISTER)
    shard_bytes: int
    masks: int = False  # x is a ReLU's output, so dx is zeroed where x is not positive
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ahead_0: Address = None  # as in `prefetch_ahead`, like the next three
    ahead_1: Address = None
    ahead_2: Address = None
    ahead_3: Address = None


@inlined
def _visit_panel(op: SparseBackward, site: int, panel: int, ends: tuple[bool, bool], common: int) -> None:
    pixels = int64s(op.indirection + 8 * site * op.taps)
    starts = int32s(op.starts + 4 * panel * op.channels)
    sums = op.sums + op.shard * op.shard_bytes
    is_first, is_last = ends
    k = int(starts[0])
    for channel in range(op.channels):
        row = (site * op.channels + channel) * ROW_BYTES
        x = opaque(op.x + row)
        out = opaque(op.dx + row)
        if is_first:
            prefetch_ahead(op, row - op.first_site * op.channels * ROW_BYTES)
        dx = _zero_quarters() if is_first else _load_quarters(out)
        first_of_x = load(x, _QUARTER)
        end = int(starts[channel + 1])
        while k != end:
            dy = opaque((common or pixels[int32s(op.tap_of)[k]]) + int32s(op.offset_of)[k])
            dx = _both_products(dy, floats(op.values)[k], x, first_of_x, dx, sums + k * _SUM_BYTES)
            k = opaque(k + 1)
        _store_quarters(out, dx)
        if is_last and op.masks:
            for at in range(0, ROW_BYTES, _QUARTER_BYTES):
                store(out + at, where(load(x + at, _QUARTER) > 0.0, load(out + at, _QUARTER), 0.0))


@Kernel
def sparse_backward(arguments: Pointer[SparseBackward], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    if not op.continues:
        clear(op.sums + op.shard * op.shard_bytes, op.shard_bytes)
    for site in sites_of(op):
        panel_range = int32s(op.panel_ranges + 12 * (site % op.positions))
        common = int64s(op.indirection)[site * op.taps + panel_range[2]] if panel_range[2] >= 0 else 0
        for panel in range(panel_range[0], panel_range[1]):
            _visit_panel(op, site, panel, (panel == panel_range[0], panel + 1 == panel_range[1]), common)


class EntrySums(NamedTuple):
    """The arguments of `finish_entries`."""

    sums: Address
    shards: int
    shard_bytes: int
    counts: Address
    entry_of: Address  # int32: where each entry of the transposed matrix is in the packed order
    grads: Address


@Kernel
def finish_entries(arguments: Pointer[EntrySums], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    for k in range(*split_range(int64s(op.counts)[0], task, tasks)):
        total = load(op.sums + k * _SUM_BYTES, REGISTER)
        for shard in range(1, op.shards):
            total = total + load(op.sums + shard * op.shard_bytes + k * _SUM_BYTES, REGISTER)
        floats(op.grads)[int32s(op.entry_of)[k]] = reduce_sum(total)
