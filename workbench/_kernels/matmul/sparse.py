"""Matrix products that read only the live weights.

Entries are sorted by (panel, row, column), where a panel is a range of columns whose rows of x fit in a cache. An
entry's offset includes its tap's offset in the window, which the indirection table leaves out. So all the taps of a
window that is clear of the padding have one address, and the loop need not look them up, which is a third quicker.
"""

from typing import Any, NamedTuple

from workbench._kernels.matmul.arguments import Matmul, WeightGradient, gradient_task, keep_subtotals, task_bounds
from workbench._kernels.runtime.bands import prefetch_ahead
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import floats, int32s, int64s, opaque, prefetch, split_range
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import any_lane, dot_products, reduce_sum, reduce_sum_four
from workbench._kernels.simd.vectors import (
    Vector,
    bits_as_ints,
    full,
    lane_indices,
    load,
    load_where,
    multiply_add,
    store,
    store_where,
    where,
)

PAIRS_SITES = REGISTER == 16
"""Whether two sites are multiplied at once. A row in only four registers would wait for each multiply-add's result."""


class Window(NamedTuple):
    """What one site reads."""

    site: int
    pixels: int  # its row of the indirection table
    common: int  # the address that all its taps share, or 0
    first_panel: int
    last_panel: int


@inlined
def window_at(op: Any, site: int) -> Window:
    """A sparse site is so quick that waiting for its tables would show, so those of a later one are prefetched."""
    pixels = op.indirection + 8 * site * op.taps
    ranges = op.panel_ranges + 12 * (site % op.positions)
    prefetch(ranges + 64)
    prefetch(pixels + 32 * op.taps)
    prefetch(pixels + 32 * op.taps + 64)
    panel_range = int32s(ranges)
    common = int64s(pixels)[panel_range[2]] if panel_range[2] >= 0 else 0
    return Window(site, pixels, common, panel_range[0] + 0, panel_range[1] - 1)


@inlined
def address_of_entry(op: Any, window: Window, k: int, is_clear: bool) -> int:
    """The address of the row that entry k multiplies. The tables are padded, so k may run past the last."""
    pixel = window.common if is_clear else int64s(window.pixels)[int32s(op.tap_of)[k]]
    return int(pixel + int32s(op.offset_of)[k])


@inlined
def _two_addresses(op: Any, window: Window, k: int, is_clear: bool) -> tuple[int, int]:
    if is_clear:  # Loads limit the loops, so one fetches both offsets.
        offsets = opaque(int64s(op.offset_of + 4 * k)[0])
        return window.common + (offsets << 32 >> 32), window.common + (offsets >> 32)
    return address_of_entry(op, window, k, False), address_of_entry(op, window, k + 1, False)


@inlined
def _sums_so_far(op: Matmul, row: int, at: int, is_first: bool) -> Vector:
    return full(floats(op.bias)[row] if op.bias else 0.0, LANES) if is_first else load(op.y + at, LANES)


@inlined
def _store_sums(y: int, relu_output: int, at: int, floor: float, sums: Vector) -> None:
    if relu_output:
        sums = where(load(relu_output + at, LANES) > 0.0, sums, 0.0)
    store(y + at, clamp_min(sums, floor))


@inlined
def _microkernel(
    op: Matmul, own: Window, other: Window, rows: tuple[int, int], panel: int, is_clear: bool, is_pair: bool
) -> None:
    """Multiply a range of rows by one panel, for one site or for two. The last two arguments are constants.

    Addresses are computed two entries ahead, since loads that wait for theirs slow one site's loop by a fifth.
    """
    starts = int32s(op.starts + 4 * panel * op.rows)
    is_first = panel == own.first_panel
    floor = relu_floor(panel == own.last_panel and op.fuse_relu != 0)
    relu_output = op.relu_output if panel == own.last_panel else 0
    apart = (other.site - own.site) * op.rows * ROW_BYTES
    k = int(starts[rows[0]])
    near = address_of_entry(op, own, k, is_clear)
    far = address_of_entry(op, own, k + 1, is_clear)
    for row in range(*rows):
        at = (own.site * op.rows + row) * ROW_BYTES
        end = int(starts[row + 1])
        if is_first:
            prefetch_ahead(op.ahead)
        elif k == end and panel != own.last_panel:
            continue
        sums = _sums_so_far(op, row, at, is_first)
        other_sums = _sums_so_far(op, row, at + apart, is_first)
        while PAIRS_SITES and not is_pair and k + 1 < end:  # A lone site is mostly a Dense layer's, with long rows.
            sums = multiply_add(floats(op.values)[k], load(opaque(near), LANES), sums)
            sums = multiply_add(floats(op.values)[k + 1], load(opaque(far), LANES), sums)
            k = opaque(k + 2)
            near, far = _two_addresses(op, own, k, is_clear)
        while k != end:
            weight = floats(op.values)[k]
            if is_pair:
                x = opaque(address_of_entry(op, own, k, is_clear))
                other_sums = multiply_add(
                    weight, load(opaque(address_of_entry(op, other, k, is_clear)), LANES), other_sums
                )
            else:
                x = near
                near = far
                far = address_of_entry(op, own, k + 2, is_clear)
            # Unrolled, the loop would have one more branch to mispredict in every short row.
            sums = multiply_add(weight, load(x, LANES), sums)
            k = opaque(k + 1)
        _store_sums(op.y, relu_output, at, floor, sums)
        if is_pair:
            _store_sums(op.y, relu_output, at + apart, floor, other_sums)


@inlined
def _multiply(op: Matmul, own: Window, other: Window, rows: tuple[int, int], is_pair: bool) -> None:
    for panel in range(own.first_panel, own.last_panel + 1):
        if op.subtotals and panel > own.first_panel:
            for site in range(own.site, other.site + 1):
                keep_subtotals(op, site, rows, panel - own.first_panel, panel == own.last_panel)
        if own.common and other.common:
            _microkernel(op, own, other, rows, panel, True, is_pair)
        else:
            _microkernel(op, own, other, rows, panel, False, is_pair)


@Kernel
def sparse_matmul(arguments: Pointer[Matmul], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    (site, end), rows = task_bounds(op, task, tasks)
    while site < end:
        own = window_at(op, site)
        other = window_at(op, site + 1) if PAIRS_SITES and site + 1 < end else own
        if PAIRS_SITES and other.site != site and other.first_panel == own.first_panel:
            _multiply(op, own, other, rows, True)
            site += 2
        else:
            _multiply(op, own, own, rows, False)
            site += 1


@inlined
def _segment_at(starts: int, segments: int, entry: int) -> int:
    """The first segment that begins at or after an entry."""
    low = 0
    high = segments
    while low < high:
        middle = (low + high) // 2
        if int32s(starts)[middle] < entry:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _four_addresses(op: WeightGradient, window: Window, k: int, is_clear: bool) -> tuple[int, int, int, int]:
    return _two_addresses(op, window, k, is_clear) + _two_addresses(op, window, k + 2, is_clear)


@inlined
def _add_site(
    op: WeightGradient, shard: int, window: Window, segments: tuple[int, int], is_first: bool, is_clear: bool
) -> None:
    """Add one site's terms to the gradients of some segments. `is_clear` is a constant."""
    starts = int32s(op.starts)
    grads = op.grads + shard * op.shard_bytes
    own_end = starts[segments[1]]
    bias_grads = floats(op.bias_grads + shard * op.bias_shard_bytes)
    row = segments[0] % op.rows
    ahead = _four_addresses(op, window, starts[segments[0]], is_clear)
    for segment in range(*segments):
        at = op.dy + (window.site * op.rows + row) * ROW_BYTES
        k = int(starts[segment])
        end = int(starts[segment + 1])
        if segment < op.rows:
            prefetch_ahead(op.ahead)
            if op.bias_grads:
                total = reduce_sum(load(at, LANES))
                bias_grads[row] = total if is_first else bias_grads[row] + total
        row = row + 1 if row + 1 < op.rows else 0
        if k == end:
            continue
        dy = load(at, LANES)
        # Behind a ReLU and a max pool, a fifth or more of the rows have no gradient in any lane.
        if end - k > 4 and not is_first and not any_lane(bits_as_ints(dy) != 0):
            k = end
            ahead = _four_addresses(op, window, end, is_clear)
        while k < end and is_first and end + 4 <= own_end:
            rows_of_x = ahead
            ahead = _four_addresses(op, window, min(k + 4, end), is_clear)
            store(grads + 4 * k, reduce_sum_four(*dot_products(dy, rows_of_x)))  # The next segments mend the overrun.
            k = opaque(k + 4)
        while k < end:
            rows_of_x = ahead
            ahead = _four_addresses(op, window, min(k + 4, end), is_clear)
            in_segment = lane_indices(4) < end - k
            sums = reduce_sum_four(*dot_products(dy, rows_of_x))
            if k + 4 <= own_end and not is_first:
                store(grads + 4 * k, where(in_segment, sums, 0.0) + load(grads + 4 * k, 4))
            else:
                sums = sums if is_first else sums + load_where(grads + 4 * k, in_segment)
                store_where(grads + 4 * k, sums, in_segment)
            k = opaque(k + 4)


@Kernel
def sparse_weight_gradient(arguments: Pointer[WeightGradient], task: int, tasks: int, step: int) -> None:
    """The gradient of the live weights, with a row of dy kept in registers.

    A block is an equal share of the entries, however unevenly the rows hold them.
    """
    op = arguments[0]
    shard, block, (first_site, last_site) = gradient_task(op, task, tasks)
    count = op.panels * op.rows
    first_entry, last_entry = split_range(int32s(op.starts)[count], block, op.blocks)
    last = _segment_at(op.starts, count, last_entry) if block + 1 < op.blocks else count
    segments = _segment_at(op.starts, count, first_entry), last
    for site in range(first_site, last_site):
        window = window_at(op, site)
        is_first = site == first_site and not op.continues
        if window.common and is_first:  # A Dense layer's shard often has only this site.
            _add_site(op, shard, window, segments, True, True)
        elif window.common:
            _add_site(op, shard, window, segments, False, True)
        else:
            _add_site(op, shard, window, segments, is_first, False)
