"""Products with the live weights alone.

Entries are sorted by (panel, row, column), where a panel is a range of columns whose rows of x fit in a cache.
An entry's offset includes its tap's place in the window, and each source has that place taken off. So all the sources
of a window clear of the padding are one address, and the loop need not look them up, which is a third quicker.
"""

from workbench._kernels.functions import at_least
from workbench._kernels.jit import Kernel, Pointer, inlined
from workbench._kernels.linear import Product, WeightGradient, add_bias_gradients, floor_of
from workbench._kernels.memory import floats, int32s, int64s, opaque, share
from workbench._kernels.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.shuffles import four_totals
from workbench._kernels.vectors import full, lane, load, multiply_add, store, where

_PAIR = 2 * REGISTER


@Kernel
def sparse_product(arguments: Pointer[Product], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    first_site, last_site = share(op.sites, task // op.blocks, tasks // op.blocks)
    first_row, last_row = share(op.rows, task % op.blocks, op.blocks)
    values, tap, offset = floats(op.values), int32s(op.tap_of), int32s(op.offset_of)
    for site in range(first_site, last_site):
        pixels, route = int64s(op.sources + 8 * site * op.taps), int32s(op.routes + 12 * (site % op.positions))
        first_panel, last_panel, common = route[0], route[1] - 1, pixels[route[2]] if route[2] >= 0 else 0
        for panel in range(first_panel, last_panel + 1):
            starts = int32s(op.starts + 4 * panel * op.rows)
            fresh, last = panel == first_panel, panel == last_panel
            floor, gate = floor_of(last and op.rectify != 0), op.gate if last else 0
            for row in range(first_row, last_row):
                at = (site * op.rows + row) * ROW_BYTES
                sums = full(floats(op.bias)[row] if op.bias else 0.0, LANES) if fresh else load(op.y + at, LANES)
                k, end = int(starts[row]), int(starts[row + 1])
                # Unrolled, each loop would have one more branch to mispredict in every row.
                if common:
                    while k != end:
                        sums = multiply_add(values[k], load(common + offset[k], LANES), sums)
                        k = opaque(k + 1)
                else:
                    while k != end:
                        sums = multiply_add(values[k], load(pixels[tap[k]] + offset[k], LANES), sums)
                        k = opaque(k + 1)
                if gate:
                    sums = where(load(gate + at, LANES) > 0.0, sums, 0.0)
                store(op.y + at, at_least(sums, floor))


@inlined
def _segment_at(starts: int, segments: int, entry: int) -> int:
    """The first (panel, row) that begins at or after an entry."""
    low, high = 0, segments
    while low < high:
        middle = (low + high) // 2
        if int32s(starts)[middle] < entry:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _four_gradients(
    op: WeightGradient, out: int, start: int, stop: int, row: int, k0: int, end: int, fresh: bool
) -> None:
    """Four entries share each load of dy and one sum across lanes. Those past the row's end repeat its last."""
    tap, offset, grads = int32s(op.tap_of), int32s(op.offset_of), floats(out)
    k1, k2, k3 = min(k0 + 1, end), min(k0 + 2, end), min(k0 + 3, end)
    a = b = c = d = full(0.0, _PAIR)
    for site in range(start, stop):
        pixels, y = int64s(op.sources + 8 * site * op.taps), op.dy + (site * op.rows + row) * ROW_BYTES
        x0, x1 = pixels[tap[k0]] + offset[k0], pixels[tap[k1]] + offset[k1]
        x2, x3 = pixels[tap[k2]] + offset[k2], pixels[tap[k3]] + offset[k3]
        for part in range(0, ROW_BYTES, 4 * _PAIR):
            dy = load(y + part, _PAIR)
            a, b = multiply_add(dy, load(x0 + part, _PAIR), a), multiply_add(dy, load(x1 + part, _PAIR), b)
            c, d = multiply_add(dy, load(x2 + part, _PAIR), c), multiply_add(dy, load(x3 + part, _PAIR), d)
    sums = four_totals(a, b, c, d)
    g0, g1, g2, g3 = lane(sums, 0), lane(sums, 1), lane(sums, 2), lane(sums, 3)
    if not fresh:
        g0, g1, g2, g3 = g0 + grads[k0], g1 + grads[k1], g2 + grads[k2], g3 + grads[k3]
    grads[k0], grads[k1], grads[k2], grads[k3] = g0, g1, g2, g3


@Kernel
def sparse_weight_gradient(arguments: Pointer[WeightGradient], task: int, tasks: int, step: int) -> None:
    """A block is an equal share of the entries, however unevenly the rows hold them."""
    op = arguments[0]
    shard, block = task // op.blocks, task % op.blocks
    first_site, last_site = share(op.sites, shard, tasks // op.blocks)
    starts, segments = int32s(op.starts), op.panels * op.rows
    first_entry, last_entry = share(starts[segments], block, op.blocks)
    first, last = _segment_at(op.starts, segments, first_entry), _segment_at(op.starts, segments, last_entry)
    grads = op.grads + shard * op.shard_bytes
    for start in range(first_site, last_site, op.chunk):
        stop, fresh = min(start + op.chunk, last_site), start == first_site
        row = first % op.rows
        for segment in range(first, last):
            end = starts[segment + 1]
            for k in range(starts[segment], end, 4):
                _four_gradients(op, grads, start, stop, row, k, end - 1, fresh)
            row = row + 1 if row + 1 < op.rows else 0
        if op.bias_grads:
            add_bias_gradients(op, shard, block, start, stop, fresh)
