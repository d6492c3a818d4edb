"""The backward pass of a convolution and the max pool behind it.

Only a window's argmax has a gradient, and behind a ReLU not even all of those, so the work is done for them alone.
"""

from typing import NamedTuple

from workbench._kernels.layers.rows import clear
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import (
    Address,
    floats,
    int32s,
    int64s,
    opaque,
    prefetch,
    split_range,
    stack_space,
)
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.compress import COMPRESS_LANES, append_nonzeros
from workbench._kernels.simd.shuffles import lane_bits, load_transposed, lowest_bit, reduce_sum
from workbench._kernels.simd.vectors import (
    ThreeVectors,
    Vector,
    bits_as_floats,
    full,
    lane_indices,
    load,
    load_ints,
    multiply_add,
    store,
    where,
)

GROUP = 16
"""The number of samples that go backward together: one cache line of each row."""
VECTORS = 3
"""The vectors that are summed together. A window's vectors are padded to a multiple of it."""
NARROW = 4
_POSITIONS = 4
_ROWS_PER_WORD = 48
_AHEAD = 32 * ROW_BYTES
"""The bytes to prefetch ahead. A group reads one line in four, which no prefetcher follows by itself."""
_GAP = 4 * (GROUP * _POSITIONS + COMPRESS_LANES)
LIST_FLOATS = 2 * _GAP // 4
_BYTES = 4 * REGISTER


class ConvMaxPoolGradient(NamedTuple):
    """The arguments of `conv_max_pool_gradient`. A task is a range of shards, each a range of groups of samples.

    Here a *sample* is one input with its padding, channels last. An argmax is coded as the byte of the sample at which
    its convolution's window begins.
    """

    x: Address
    features: int
    dy: Address
    indices: Address
    rows: int
    windows: int
    groups: int
    shards: int
    feature_of: Address  # int32 for each float of a sample, or -1 for padding
    sample_floats: int  # a multiple of 16
    padding: Address  # a row of zeros
    offsets: Address  # int64: the bytes from a window's beginning to each of its vectors
    vectors: int
    compress_table: Address
    scratch: Address
    scratch_bytes: int  # for each task: a group's samples, dy and indices, the lists, and an int64 for each row
    sums: Address = None  # (shard, row, vector) of the weights' gradient
    bias_grads: Address = None
    bias_shard_bytes: int = 0
    weights: Address = None  # (row, vector), if the input's gradient is wanted
    starts: Address = None  # with `argmax_codes`, as in `ConvMaxPool`
    argmax_codes: Address = None
    pooled_floats: int = 0  # for one sample's dy, and a spare vector
    dx: Address = None
    relu_output: Address = None
    narrow: int = False  # a window is VECTORS runs of at most NARROW floats, as in an image of one channel


@inlined
def _transpose_lanes(rows: int, first_lane: int, lanes: int, out: int, sample_bytes: int) -> None:
    """Transpose a register's worth of rows, whose addresses are at `rows`, so that each lane's values are adjacent."""
    for lane in range(0, lanes, 4):
        values = load_transposed(rows, 4 * (first_lane + lane))
        at = out + lane * sample_bytes
        store(at, values[0])
        store(at + sample_bytes, values[1])
        store(at + 2 * sample_bytes, values[2])
        store(at + 3 * sample_bytes, values[3])


@inlined
def _transpose_in(op: ConvMaxPoolGradient, group: int, table: int, samples: int) -> None:
    """Transpose a group's lanes of x into padded samples."""
    x = op.x + group * GROUP // LANES * op.features * ROW_BYTES
    for first in range(0, op.sample_floats, REGISTER):
        for index in range(REGISTER):
            feature = int32s(op.feature_of)[first + index]
            int64s(table)[index] = x + feature * ROW_BYTES if feature >= 0 else op.padding
            prefetch(x + feature * ROW_BYTES + _AHEAD + 4 * (group * GROUP % LANES))
        _transpose_lanes(table, group * GROUP % LANES, GROUP, samples + 4 * first, 4 * op.sample_floats)


@inlined
def _store_dx(op: ConvMaxPoolGradient, feature: int, at: int, values: Vector) -> None:
    if feature >= 0:
        at += feature * ROW_BYTES
        prefetch(op.dx + at + _AHEAD)
        grad = bits_as_floats(values)
        store(op.dx + at, where(load(op.relu_output + at, REGISTER) > 0.0, grad, 0.0) if op.relu_output else grad)


@inlined
def _transpose_out(op: ConvMaxPoolGradient, group: int, table: int, grads: int) -> None:
    """Transpose a group's gradients back into the lanes of dx."""
    start = group * GROUP // LANES * op.features * ROW_BYTES + 4 * (group * GROUP % LANES)
    for index in range(GROUP):
        int64s(table)[index] = grads + 4 * index * op.sample_floats
    for first in range(0, op.sample_floats, 4):
        features = int32s(op.feature_of + 4 * first)
        if features[0] & features[1] & features[2] & features[3] >= 0:
            for lane in range(0, GROUP, REGISTER):
                values = load_transposed(table + 8 * lane, 4 * first)
                at = start + 4 * lane
                _store_dx(op, features[0], at, values[0])
                _store_dx(op, features[1], at, values[1])
                _store_dx(op, features[2], at, values[2])
                _store_dx(op, features[3], at, values[3])


@inlined
def _compress_gradients(
    op: ConvMaxPoolGradient, group: int, first: int, last: int, lists: int, ends: int, biases: int
) -> None:
    """For each filter, list the nonzero gradients of some windows with their argmax, and sum the bias's gradient."""
    start = group * GROUP // LANES * op.windows * op.rows * ROW_BYTES + 4 * (group * GROUP % LANES)
    for row in range(op.rows):
        end = lists + 2 * _GAP * row
        sums = full(0.0, COMPRESS_LANES)
        for window in range(first, last):
            ahead = start + ((window + _POSITIONS) * op.rows + row) * ROW_BYTES
            prefetch(op.dy + ahead)
            prefetch(op.indices + ahead)
            for lane in range(0, GROUP, COMPRESS_LANES):
                at = start + (window * op.rows + row) * ROW_BYTES + 4 * lane
                argmax_codes = load_ints(op.indices + at, COMPRESS_LANES)
                dy = where(argmax_codes < 0, 0.0, load(op.dy + at, COMPRESS_LANES))
                offsets = argmax_codes + (lane_indices(COMPRESS_LANES) + lane) * (4 * op.sample_floats)
                end = append_nonzeros(op.compress_table, dy, offsets, end, _GAP)
                sums = sums + dy
        int64s(ends)[row] = end
        if biases:
            floats(biases)[row] += reduce_sum(sums)


@inlined
def _bases(op: ConvMaxPoolGradient, samples: int, vector: int) -> tuple[int, int, int]:
    offsets = int64s(op.offsets + 8 * vector)
    return opaque(samples + offsets[0]), opaque(samples + offsets[1]), opaque(samples + offsets[2])


@inlined
def _load_three(at: int) -> ThreeVectors:
    return load(at, REGISTER), load(at + _BYTES, REGISTER), load(at + 2 * _BYTES, REGISTER)


@inlined
def _add_three(at: int, sums: ThreeVectors) -> None:
    store(at, load(at, REGISTER) + sums[0])
    store(at + _BYTES, load(at + _BYTES, REGISTER) + sums[1])
    store(at + 2 * _BYTES, load(at + 2 * _BYTES, REGISTER) + sums[2])


@inlined
def _add_window(sums: ThreeVectors, grad: float, bases: tuple[int, int, int], offset: int) -> ThreeVectors:
    return (
        multiply_add(grad, load(bases[0] + offset, REGISTER), sums[0]),
        multiply_add(grad, load(bases[1] + offset, REGISTER), sums[1]),
        multiply_add(grad, load(bases[2] + offset, REGISTER), sums[2]),
    )


@inlined
def _add_to_weights(
    op: ConvMaxPoolGradient, samples: int, vector: int, lists: int, ends: int, sums: int, six: bool
) -> None:
    """Add the listed gradients times their windows to three or six vectors of each filter's gradient."""
    near = _bases(op, samples, vector)
    far = _bases(op, samples, vector + VECTORS * six)
    zero = full(0.0, REGISTER)
    for row in range(op.rows):
        k = lists + 2 * _GAP * row
        end = int64s(ends)[row]
        out = sums + (row * op.vectors + vector) * _BYTES
        first = second = (zero, zero, zero)
        following = int32s(k + _GAP)[0]
        after = int32s(k + _GAP)[1]
        while k != end:
            grad = floats(k)[0]
            offset = opaque(following)
            following = after
            after = int32s(k + _GAP)[2]
            first = _add_window(first, grad, near, offset)
            if six:
                second = _add_window(second, grad, far, offset)
            k = opaque(k + 4)
        _add_three(out, first)
        if six:
            _add_three(out + VECTORS * _BYTES, second)


@inlined
def _add_narrow_window(sums: ThreeVectors, bases: tuple[int, int, int], k: int) -> ThreeVectors:
    grad = floats(k)[0]
    offset = int32s(k + _GAP)[0]
    return (
        multiply_add(grad, load(bases[0] + offset, NARROW), sums[0]),
        multiply_add(grad, load(bases[1] + offset, NARROW), sums[1]),
        multiply_add(grad, load(bases[2] + offset, NARROW), sums[2]),
    )


@inlined
def _add_to_narrow_weights(op: ConvMaxPoolGradient, samples: int, lists: int, ends: int, sums: int) -> None:
    """Like `_add_to_weights`, in short vectors. A whole register would mostly straddle two banks of the cache."""
    bases = _bases(op, samples, 0)
    zero = full(0.0, NARROW)
    for row in range(op.rows):
        k = lists + 2 * _GAP * row
        end = int64s(ends)[row]
        out = sums + row * VECTORS * _BYTES
        # Entries go in pairs, to hide the latency of a multiply-add, so a zero pads the list.
        floats(end)[0] = 0.0
        int32s(end + _GAP)[0] = 0
        even = odd = (zero, zero, zero)
        while k < end:
            even = _add_narrow_window(even, bases, k)
            odd = _add_narrow_window(odd, bases, k + 4)
            k = opaque(k + 8)
        store(out, load(out, NARROW) + (even[0] + odd[0]))
        store(out + _BYTES, load(out + _BYTES, NARROW) + (even[1] + odd[1]))
        store(out + 2 * _BYTES, load(out + 2 * _BYTES, NARROW) + (even[2] + odd[2]))


@inlined
def _transpose_pooled(op: ConvMaxPoolGradient, group: int, table: int, source: int, out: int) -> None:
    """Transpose a group's lanes of an array that is shaped like the pool's output."""
    count = op.windows * op.rows
    start = source + group * GROUP // LANES * count * ROW_BYTES
    first_lane = group * GROUP % LANES
    for first in range(0, count, REGISTER):
        for index in range(REGISTER):
            int64s(table)[index] = start + min(first + index, count - 1) * ROW_BYTES
            prefetch(start + (first + index) * ROW_BYTES + _AHEAD + 4 * first_lane)
        _transpose_lanes(table, first_lane, GROUP, out + 4 * first, 4 * op.pooled_floats)


@inlined
def _add_weights(sums: ThreeVectors, grad: float, at: int) -> ThreeVectors:
    a, b, c = _load_three(at)
    return multiply_add(grad, a, sums[0]), multiply_add(grad, b, sums[1]), multiply_add(grad, c, sums[2])


@inlined
def _add_at(window: int, offsets: int, sums: ThreeVectors) -> None:
    a = window + int64s(offsets)[0]
    b = window + int64s(offsets)[1]
    c = window + int64s(offsets)[2]
    store(a, load(a, REGISTER) + sums[0])
    store(b, load(b, REGISTER) + sums[1])
    store(c, load(c, REGISTER) + sums[2])


@inlined
def _add_to_window(
    op: ConvMaxPoolGradient, window: int, dy: int, weights: int, rows: int, vector: int, nine: bool
) -> None:
    """Add to one window of dx. `rows` has a bit for each filter whose argmax is at that position."""
    zero = full(0.0, REGISTER)
    weights = weights + vector * _BYTES
    first = second = third = (zero, zero, zero)
    while rows:
        row = lowest_bit(rows)
        grad = floats(dy)[row]
        at = weights + row * op.vectors * _BYTES
        rows = opaque(rows & (rows - 1))
        first = _add_weights(first, grad, at)
        if nine:
            second = _add_weights(second, grad, at + 3 * _BYTES)
            third = _add_weights(third, grad, at + 6 * _BYTES)
    _add_at(window, op.offsets + 8 * vector, first)
    if nine:
        _add_at(window, op.offsets + 8 * (vector + 3), second)
        _add_at(window, op.offsets + 8 * (vector + 6), third)


@inlined
def _input_gradient(op: ConvMaxPoolGradient, grads: int, dy: int, argmax_codes: int) -> None:
    """Compute one sample's dx. All the filters with their argmax at a position are summed before it is written."""
    for window in range(op.windows):
        for first_row in range(0, op.rows, _ROWS_PER_WORD):
            at = 4 * (window * op.rows + first_row)
            count = min(_ROWS_PER_WORD, op.rows - first_row)
            weights = op.weights + first_row * op.vectors * _BYTES
            for k in range(int64s(op.starts)[window], int64s(op.starts)[window + 1]):
                code = int32s(op.argmax_codes)[k]
                rows = 0
                part = 0
                while part < count:
                    is_argmax = load_ints(argmax_codes + at + 4 * part, COMPRESS_LANES) == code
                    has_gradient = load(dy + at + 4 * part, COMPRESS_LANES) != 0.0
                    rows = rows | lane_bits(is_argmax & has_gradient) << part
                    part = opaque(part + COMPRESS_LANES)
                rows &= (1 << count) - 1
                vector = 0 if rows else op.vectors
                while vector + 9 <= op.vectors:
                    _add_to_window(op, grads + code, dy + at, weights, rows, vector, True)
                    vector += 9
                while vector < op.vectors:
                    _add_to_window(op, grads + code, dy + at, weights, rows, vector, False)
                    vector += 3


@Kernel
def conv_max_pool_gradient(arguments: Pointer[ConvMaxPoolGradient], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    table = stack_space(GROUP)
    samples = op.scratch + task * op.scratch_bytes
    dy = samples + 4 * GROUP * op.sample_floats
    argmax_codes = dy + 4 * GROUP * op.pooled_floats
    lists = dy + 8 * GROUP * op.pooled_floats
    ends = lists + 2 * _GAP * op.rows
    shard_bytes = op.rows * op.vectors * _BYTES
    first_shard, last_shard = split_range(op.shards, task, tasks)
    for shard in range(first_shard, last_shard):
        sums = op.sums + shard * shard_bytes if op.sums else 0
        biases = op.bias_grads + shard * op.bias_shard_bytes if op.bias_grads else 0
        clear(sums, shard_bytes if sums else 0)
        clear(biases, op.bias_shard_bytes if biases else 0)
        first_group, last_group = split_range(op.groups, shard, op.shards)
        for group in range(first_group, last_group):
            if sums:
                _transpose_in(op, group, table, samples)
            for window in range(0, op.windows if sums else 0, _POSITIONS):
                _compress_gradients(op, group, window, min(window + _POSITIONS, op.windows), lists, ends, biases)
                for vector in range(0, op.vectors, 2 * VECTORS):
                    if op.narrow:
                        _add_to_narrow_weights(op, samples, lists, ends, sums)
                    elif vector + VECTORS < op.vectors:
                        _add_to_weights(op, samples, vector, lists, ends, sums, True)
                    else:
                        _add_to_weights(op, samples, vector, lists, ends, sums, False)
            if op.dx:
                _transpose_pooled(op, group, table, op.dy, dy)
                _transpose_pooled(op, group, table, op.indices, argmax_codes)
                for lane in range(GROUP):  # The samples are no longer needed, so their gradients overwrite them.
                    grads = samples + 4 * lane * op.sample_floats
                    lane_offset = 4 * lane * op.pooled_floats
                    clear(grads, 4 * op.sample_floats)
                    _input_gradient(op, grads, dy + lane_offset, argmax_codes + lane_offset)
                _transpose_out(op, group, table, samples)
