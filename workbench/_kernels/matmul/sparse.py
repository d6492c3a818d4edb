"""Matrix products that read only the live weights.

Entries are sorted by (panel, row, column), where a panel is a range of columns whose rows of x fit in a cache. An
entry's offset includes its tap's offset in the window, which the indirection table leaves out. So all the taps of a
window that is clear of the padding have one address, and the loop need not look them up, which is a third quicker.
"""

from workbench._kernels.layers.rows import prefetch_ahead
from workbench._kernels.matmul.arguments import Matmul, WeightGradient, gradient_task, keep_subtotals, task_bounds
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import floats, int32s, int64s, opaque, split_range
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import any_lane, dot_products, reduce_sum, reduce_sum_four
from workbench._kernels.simd.vectors import (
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


@inlined
def _address(op: Matmul | WeightGradient, pixels: int, common: int, k: int) -> int:
    """The address of the row of x that entry k multiplies. The tables are padded, so k may run past the last."""
    return int((common or int64s(pixels)[int32s(op.tap_of)[k]]) + int32s(op.offset_of)[k])


@inlined
def _microkernel(
    op: Matmul, site: int, rows: tuple[int, int], panel: int, ends: tuple[bool, bool], common: int
) -> None:
    """Multiply a range of rows by one panel.

    Addresses are computed two entries ahead, since loads that wait for theirs slow the loop by a fifth.
    """
    pixels = op.indirection + 8 * site * op.taps
    starts = int32s(op.starts + 4 * panel * op.rows)
    is_first, last = ends
    floor = relu_floor(last and op.fuse_relu != 0)
    relu_output = op.relu_output if last else 0
    k = int(starts[rows[0]])
    near = _address(op, pixels, common, k)
    far = _address(op, pixels, common, k + 1)
    for row in range(*rows):
        at = (site * op.rows + row) * ROW_BYTES
        end = int(starts[row + 1])
        if is_first:
            prefetch_ahead(op, at - op.first_site * op.rows * ROW_BYTES)
        sums = full(floats(op.bias)[row] if op.bias else 0.0, LANES) if is_first else load(op.y + at, LANES)
        while k != end:
            x = near
            near = far
            far = _address(op, pixels, common, k + 2)
            # Unrolled, the loop would have one more branch to mispredict in every row.
            sums = multiply_add(floats(op.values)[k], load(x, LANES), sums)
            k = opaque(k + 1)
        if relu_output:
            sums = where(load(relu_output + at, LANES) > 0.0, sums, 0.0)
        store(op.y + at, clamp_min(sums, floor))


@Kernel
def sparse_matmul(arguments: Pointer[Matmul], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    (first_site, last_site), rows = task_bounds(op, task, tasks)
    for site in range(first_site, last_site):
        pixels = int64s(op.indirection + 8 * site * op.taps)
        panel_range = int32s(op.panel_ranges + 12 * (site % op.positions))
        first_panel = panel_range[0]
        last_panel = panel_range[1] - 1
        common = pixels[panel_range[2]] if panel_range[2] >= 0 else 0
        for panel in range(first_panel, last_panel + 1):
            is_first = panel == first_panel
            last = panel == last_panel
            if op.subtotals and not is_first:
                keep_subtotals(op, site, rows, panel - first_panel, last)
            if common:
                _microkernel(op, site, rows, panel, (is_first, last), common)
            else:
                _microkernel(op, site, rows, panel, (is_first, last), 0)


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
def _four_addresses(op: WeightGradient, pixels: int, common: int, k: int) -> tuple[int, int, int, int]:
    if common:
        offset = int32s(op.offset_of + 4 * k)
        return common + offset[0], common + offset[1], common + offset[2], common + offset[3]
    a = _address(op, pixels, 0, k)
    b = _address(op, pixels, 0, k + 1)
    return a, b, _address(op, pixels, 0, k + 2), _address(op, pixels, 0, k + 3)


@Kernel
def sparse_weight_gradient(arguments: Pointer[WeightGradient], task: int, tasks: int, step: int) -> None:
    """The gradient of the live weights, with a row of dy kept in registers.

    A block is an equal share of the entries, however unevenly the rows hold them.
    """
    op = arguments[0]
    shard, block, (first_site, last_site) = gradient_task(op, task, tasks)
    starts = int32s(op.starts)
    segments = op.panels * op.rows
    first_entry, last_entry = split_range(starts[segments], block, op.blocks)
    first = _segment_at(op.starts, segments, first_entry)
    last = _segment_at(op.starts, segments, last_entry) if block + 1 < op.blocks else segments
    grads = op.grads + shard * op.shard_bytes
    own_end = starts[last]
    bias_grads = floats(op.bias_grads + shard * op.bias_shard_bytes)
    biases = op.rows if op.bias_grads else 0
    for site in range(first_site, last_site):
        pixels = op.indirection + 8 * site * op.taps
        panel_range = int32s(op.panel_ranges + 12 * (site % op.positions))
        common = int64s(pixels)[panel_range[2]] if panel_range[2] >= 0 else 0
        is_first = site == first_site and not op.continues
        row = first % op.rows
        ahead = _four_addresses(op, pixels, common, starts[first])
        for segment in range(first, last):
            dy = load(op.dy + (site * op.rows + row) * ROW_BYTES, LANES)
            k = int(starts[segment])
            end = int(starts[segment + 1])
            # Behind a ReLU and a max pool, a fifth or more of the rows have no gradient in any lane.
            if end - k > 4 and not is_first and not any_lane(bits_as_ints(dy) != 0):
                k = end
                ahead = _four_addresses(op, pixels, common, end)
            while k < end:
                rows_of_x = ahead
                ahead = _four_addresses(op, pixels, common, min(k + 4, end))
                in_segment = lane_indices(4) < end - k
                sums = where(in_segment, reduce_sum_four(*dot_products(dy, rows_of_x)), 0.0)
                if k + 4 <= own_end:
                    store(grads + 4 * k, sums if is_first else sums + load(grads + 4 * k, 4))
                else:
                    sums = sums if is_first else sums + load_where(grads + 4 * k, in_segment)
                    store_where(grads + 4 * k, sums, in_segment)
                k = opaque(k + 4)
            if segment < biases:
                bias_grads[row] = reduce_sum(dy) if is_first else bias_grads[row] + reduce_sum(dy)
            row = row + 1 if row + 1 < op.rows else 0
