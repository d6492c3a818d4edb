"""Matrix products with densely stored weights, in which a pruned weight is a zero."""

from workbench._kernels.layers.rows import prefetch_strips
from workbench._kernels.matmul.arguments import Matmul, WeightGradient, gradient_task, keep_subtotals, task_bounds
from workbench._kernels.runtime.bands import prefetch_ahead
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import floats, int32s, int64s, opaque, split_range, stack_space
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES, STRIP
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import any_lane, reduce_sum, reduce_sum_four
from workbench._kernels.simd.vectors import (
    ThreeVectors,
    Vector,
    bits_as_ints,
    full,
    full_ints,
    load,
    multiply_add,
    store,
    where,
)

PANEL = 96
"""The number of rows of x that stay in a 32 KB first-level cache while every output row uses them."""
_TABLE = 2 * PANEL
GRADIENT_PANEL = 64
_ROW_LIST = 192
_ROW_LIST_SPACE = _ROW_LIST + 2
_LISTED_ROWS = 512
_LISTED_SPACE = _LISTED_ROWS + 5


@inlined
def _load_accumulator(y: int, bias: int, row: int, is_first: bool) -> Vector:
    """A row's accumulator at the start of a panel: its bias in the first panel, and otherwise its sum so far."""
    if is_first:
        return full(floats(bias)[row] if bias else 0.0, STRIP)
    return load(y + row * ROW_BYTES, STRIP)


@inlined
def _store_accumulator(y: int, relu_output: int, row: int, floor: float, sums: Vector) -> None:
    """Store a row's accumulator, through any fused ReLU or ReLU gradient."""
    if relu_output:
        sums = where(load(relu_output + row * ROW_BYTES, STRIP) > 0.0, sums, 0.0)
    store(y + row * ROW_BYTES, clamp_min(sums, floor))


@inlined
def _microkernel(
    op: Matmul, site: int, row_list: int, table: int, count: int, is_first: bool, last: bool, six: bool
) -> None:
    """Multiply four or six listed rows by one panel. The list's last row is repeated, and stores the same numbers."""
    rows = int64s(row_list)
    r0 = rows[0]
    r1 = rows[1]
    r2 = rows[2]
    r3 = rows[3]
    r4 = rows[4]
    r5 = rows[5]
    values = op.values
    stride = op.row_stride
    bias = op.bias
    w0 = floats(values + r0 * stride)
    w1 = floats(values + r1 * stride)
    w2 = floats(values + r2 * stride)
    w3 = floats(values + r3 * stride)
    w4 = floats(values + r4 * stride)
    w5 = floats(values + r5 * stride)
    floor = relu_floor(last and op.fuse_relu != 0)
    for strip in range(0, ROW_BYTES, 4 * STRIP):
        offset = site * op.rows * ROW_BYTES + strip
        y = op.y + offset
        relu_output = op.relu_output + offset if last and op.relu_output else 0
        # With few columns, the next rows' stores would wait.
        prefetch_strips(y + (r0 + 6) * ROW_BYTES, ROW_BYTES, 6)
        s0 = _load_accumulator(y, bias, r0, is_first)
        s1 = _load_accumulator(y, bias, r1, is_first)
        s2 = _load_accumulator(y, bias, r2, is_first)
        s3 = _load_accumulator(y, bias, r3, is_first)
        s4 = _load_accumulator(y, bias, r4, is_first)
        s5 = _load_accumulator(y, bias, r5, is_first)
        for k in range(count):
            x = load(int64s(table)[2 * k] + strip, STRIP)
            column = int64s(table)[2 * k + 1]
            s0 = multiply_add(w0[column], x, s0)
            s1 = multiply_add(w1[column], x, s1)
            s2 = multiply_add(w2[column], x, s2)
            s3 = multiply_add(w3[column], x, s3)
            if six:
                s4 = multiply_add(w4[column], x, s4)
                s5 = multiply_add(w5[column], x, s5)
        _store_accumulator(y, relu_output, r0, floor, s0)
        _store_accumulator(y, relu_output, r1, floor, s1)
        _store_accumulator(y, relu_output, r2, floor, s2)
        _store_accumulator(y, relu_output, r3, floor, s3)
        if six:
            _store_accumulator(y, relu_output, r4, floor, s4)
            _store_accumulator(y, relu_output, r5, floor, s5)


@inlined
def _is_zero(row: int) -> bool:
    return not any_lane(load(row, REGISTER) != 0.0) and not any_lane(load(row, LANES) != 0.0)


@inlined
def _list_active_rows(op: Matmul, site: int, first_row: int, last_row: int, rows: int) -> int:
    """List the output rows to compute, and zero those that a fused ReLU gradient masks in every lane."""
    count = 0
    for row in range(first_row, last_row):
        at = (site * op.rows + row) * ROW_BYTES
        if op.relu_output and op.skips_zeros and _is_zero(op.relu_output + at):
            store(op.y + at, full(0.0, LANES))
        else:
            int64s(rows)[count] = row
            count = count + 1
    for extra in range(5 if count else 0):
        int64s(rows)[count + extra] = int64s(rows)[count - 1]
    return count


@inlined
def _list_columns(op: Matmul, site: int, column: int, table: int) -> tuple[int, int]:
    """List a panel's rows of x with their weights, from that column on. Returns the next column, and their number."""
    count = 0
    while column < op.columns and count < PANEL:
        tap = int32s(op.tap_of)[column]
        pixel = int64s(op.indirection)[site * op.taps + tap]
        end = (tap + 1) * op.tap_columns
        if pixel == op.padding:
            column = end
        x = pixel + (column - tap * op.tap_columns) * ROW_BYTES
        while column < end and count < PANEL:
            int64s(table)[2 * count] = x
            int64s(table)[2 * count + 1] = int64s(op.weight_of)[column]
            count += not (op.skips_zeros and _is_zero(x))
            column = opaque(column + 1)
            x += ROW_BYTES
    return column, count


@inlined
def _multiply_site(op: Matmul, site: int, first_row: int, last_row: int, table: int, rows: int) -> None:
    """Compute a range of output rows at one site, panel by panel."""
    row_count = _list_active_rows(op, site, first_row, last_row, rows)
    column = panel = 0
    while column < op.columns:
        is_first = column == 0
        column, count = _list_columns(op, site, column, table)
        last = column == op.columns
        row = 0
        if op.subtotals and not is_first:
            keep_subtotals(op, site, (first_row, last_row), panel, last)
        panel += 1
        while row < row_count:
            # Blocks of four finish 16, 32 or 10 rows with none wasted.
            left = row_count - row
            prefetch_ahead(op.ahead)
            if left <= 4 or left in (7, 8):
                _microkernel(op, site, rows + 8 * row, table, count, is_first, last, False)
                row += 4
            else:
                _microkernel(op, site, rows + 8 * row, table, count, is_first, last, True)
                row += 6


@Kernel
def dense_matmul(arguments: Pointer[Matmul], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    (first_site, last_site), (first_row, last_row) = task_bounds(op, task, tasks)
    table = stack_space(_TABLE)
    rows = stack_space(_LISTED_SPACE)
    for site in range(first_site, last_site):
        for row in range(first_row, last_row, _LISTED_ROWS):
            _multiply_site(op, site, row, min(row + _LISTED_ROWS, last_row), table, rows)


@inlined
def _add_products(sums: ThreeVectors, dy: ThreeVectors, address: int) -> ThreeVectors:
    x = load(address, REGISTER)
    return multiply_add(dy[0], x, sums[0]), multiply_add(dy[1], x, sums[1]), multiply_add(dy[2], x, sums[2])


@inlined
def _accumulate(address: int, sums: Vector, is_first: bool) -> None:
    store(address, sums if is_first else sums + load(address, 4))


@inlined
def _gradient_microkernel(
    op: WeightGradient, grads: int, start: int, stop: int, rows: int, column: int, is_first: bool
) -> None:
    """The gradient of three listed rows by four columns: twelve accumulators, with seven loads for twelve FMAs."""
    tap = int32s(op.tap_of + 4 * column)
    offset = int32s(op.offset_of + 4 * column)
    r0 = int64s(rows)[0]
    r1 = int64s(rows)[1]
    r2 = int64s(rows)[2]
    zero = full(0.0, REGISTER)
    a = b = c = d = (zero, zero, zero)
    for site in range(start, stop):
        pixels = int64s(op.indirection + 8 * site * op.taps)
        y = op.dy + site * op.rows * ROW_BYTES
        y0 = opaque(y + r0 * ROW_BYTES)
        y1 = opaque(y + r1 * ROW_BYTES)
        y2 = opaque(y + r2 * ROW_BYTES)
        x0 = opaque(pixels[tap[0]] + offset[0])
        x1 = opaque(pixels[tap[1]] + offset[1])
        x2 = opaque(pixels[tap[2]] + offset[2])
        x3 = opaque(pixels[tap[3]] + offset[3])
        for part in range(0, ROW_BYTES, 4 * REGISTER):
            dy = load(y0 + part, REGISTER), load(y1 + part, REGISTER), load(y2 + part, REGISTER)
            a = _add_products(a, dy, x0 + part)
            b = _add_products(b, dy, x1 + part)
            c = _add_products(c, dy, x2 + part)
            d = _add_products(d, dy, x3 + part)
    out = grads + 4 * column
    _accumulate(out + r0 * op.row_stride, reduce_sum_four(a[0], b[0], c[0], d[0]), is_first)
    if r1 != r0:
        _accumulate(out + r1 * op.row_stride, reduce_sum_four(a[1], b[1], c[1], d[1]), is_first)
    if r2 != r1:
        _accumulate(out + r2 * op.row_stride, reduce_sum_four(a[2], b[2], c[2], d[2]), is_first)


@inlined
def _has_gradient(op: WeightGradient, shard: int, start: int, stop: int, row: int, is_first: bool) -> bool:
    """Sum a row's bias gradient, and return whether dy has a nonzero. A ReLU often zeroes a quarter of the rows."""
    sums = full(0.0, REGISTER)
    bits = full_ints(0, REGISTER)
    for site in range(start, stop):
        for part in range(0, ROW_BYTES, 4 * REGISTER):
            dy = load(op.dy + (site * op.rows + row) * ROW_BYTES + part, REGISTER)
            sums = sums + dy
            bits = bits | bits_as_ints(dy)
    if op.bias_grads:
        bias_grads = floats(op.bias_grads + shard * op.bias_shard_bytes)
        bias_grads[row] = reduce_sum(sums) if is_first else bias_grads[row] + reduce_sum(sums)
    return bool(any_lane(bits != 0))


@Kernel
def dense_weight_gradient(arguments: Pointer[WeightGradient], task: int, tasks: int, step: int) -> None:
    """The gradient of dense weights. A block is a range of rows; columns and their tables are padded to fours."""
    op = arguments[0]
    shard, block, (first_site, last_site) = gradient_task(op, task, tasks)
    first_row, last_row = split_range(op.rows, block, op.blocks)
    grads = op.grads + shard * op.shard_bytes
    rows = stack_space(_ROW_LIST_SPACE)
    panel = GRADIENT_PANEL // op.chunk // 4 * 4
    for start in range(first_site, last_site, op.chunk):
        stop = min(start + op.chunk, last_site)
        is_first = start == first_site and not op.continues
        row = first_row
        while row < last_row:
            row_count = 0
            while row < last_row and row_count < _ROW_LIST:
                if op.is_normed or _has_gradient(op, shard, start, stop, row, is_first):
                    int64s(rows)[row_count] = int64s(rows)[row_count + 1] = int64s(rows)[row_count + 2] = row
                    row_count += 1
                elif is_first:
                    for column in range(op.columns):
                        floats(grads + row * op.row_stride)[column] = 0.0
                row += 1
            for first_column in range(0, op.columns, panel):
                for triple in range(0, row_count, 3):
                    prefetch_ahead(op.ahead)
                    for column in range(first_column, min(first_column + panel, op.columns), 4):
                        _gradient_microkernel(op, grads, start, stop, rows + 8 * triple, column, is_first)
