"""Packs a batch of samples into tiles, and unpacks the results."""

from typing import NamedTuple

import numpy as np
from numba import literally

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined, inlined_by_size
from workbench._kernels.runtime.memory import (
    Address,
    floats,
    int64s,
    opaque,
    prefetch,
    split_range,
    stack_space,
    uint8s,
)
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import load_transposed
from workbench._kernels.simd.vectors import Vector, bits_as_floats, load, load_bytes, multiply_add, store, to_floats

# 1/255 in two parts. A byte times the first is exact, so the sum rounds as a division would, at a fifth of its cost.
_SCALE_HIGH = 257 / 2**16
_SCALE_LOW = 1 / 255 - _SCALE_HIGH
_FAR_BYTES = 1024
_NEAR_BYTES = 128
"""Samples are prefetched twice. What has come from memory far ahead does not stay in the first-level cache."""
_COPY_WIDTH = 16

# The fields of a sample table, which is an array of int64.
ITEM_BYTES = 0
"""The size of the source's items: 1 for uint8, or 4 for float32."""
SKIPS_PACKING = 1
"""Whether the tiles are left unwritten, because the first layer reads the source itself."""
FIRST_SAMPLE = 8
"""The index from which `pack_batch` writes the address of each lane's sample."""


class PackBatch(NamedTuple):
    """The arguments of `pack_batch`. A task is a tile and one of `blocks` ranges of features."""

    source: Address
    features: int
    rows: Address  # int64 (step, batch)
    batch: int
    counts: Address  # int64 for each step: the samples in it
    tiles: Address
    blocks: int
    sample_table: Address


@inlined
def bytes_to_unit_range(numbers: Vector) -> Vector:
    """Bytes as floats, divided by 255."""
    values = to_floats(numbers)
    return multiply_add(values, _SCALE_HIGH, values * _SCALE_LOW)


@inlined
def _store_words(words: Vector, item_bytes: int, out: int) -> None:
    """Store a vector of 32-bit words as one row of floats, or as four rows if each word holds four bytes."""
    if item_bytes == 4:
        store(out, bits_as_floats(words))
        return
    for byte in range(4):
        store(out + byte * ROW_BYTES, bytes_to_unit_range((words >> 8 * byte) & 255))


@Kernel
def pack_batch(arguments: Pointer[PackBatch], task: int, tasks: int, step: int) -> None:
    """Transpose a batch into tiles. Idle lanes repeat the last sample, so they hold no value that real ones lack."""
    op = arguments[0]
    tile = task // op.blocks
    block = task % op.blocks
    rows = int64s(op.rows + 8 * step * op.batch)
    last_sample = int64s(op.counts)[step] - 1
    table = stack_space(LANES)
    sample_table = int64s(op.sample_table)
    item_bytes = sample_table[ITEM_BYTES]
    for lane in range(LANES):
        int64s(table)[lane] = op.source + rows[min(tile * LANES + lane, last_sample)] * op.features * item_bytes
    if block == 0:
        for lane in range(LANES):
            sample_table[FIRST_SAMPLE + tile * LANES + lane] = int64s(table)[lane]
    out = op.tiles + tile * op.features * ROW_BYTES
    per_word = 4 // item_bytes
    groups = op.features // (4 * per_word)
    first, last = split_range(groups, block, op.blocks)
    start = _FAR_BYTES if sample_table[SKIPS_PACKING] else _NEAR_BYTES + 64
    for lane in range(LANES):  # Sample by sample, since the loop below jumps between them.
        for at in range(16 * first, min(16 * last, 16 * first + start), 64):
            prefetch(int64s(table)[lane] + at)
    if sample_table[SKIPS_PACKING]:
        return
    following = stack_space(LANES)  # Past the end of this step's samples, the prefetches go on to the next step's.
    for lane in range(LANES):
        row = rows[op.batch + min(tile * LANES + lane, last_sample)]
        int64s(following)[lane] = op.source + row * op.features * item_bytes - 16 * (last - first)
    ahead = min(16 * (last - first), _FAR_BYTES)
    for group in range(first, last):
        samples = int64s(table if 16 * group + ahead < 16 * last else following)
        for lane in range(group % 4, LANES, 4):
            prefetch(samples[lane] + 16 * group + ahead)
            prefetch(int64s(table)[lane] + 16 * group + _NEAR_BYTES)
        for lane in range(0, LANES, REGISTER):
            words = load_transposed(table + 8 * lane, 16 * group)
            at = out + 4 * group * per_word * ROW_BYTES + 4 * lane
            stride = per_word * ROW_BYTES
            _store_words(words[0], item_bytes, at)
            _store_words(words[1], item_bytes, at + stride)
            _store_words(words[2], item_bytes, at + 2 * stride)
            _store_words(words[3], item_bytes, at + 3 * stride)
    if block == op.blocks - 1:
        for feature in range(4 * groups * per_word, op.features):
            for lane in range(LANES):
                sample = int64s(table)[lane]
                value = floats(sample)[feature] if per_word == 1 else uint8s(sample)[feature] / np.float32(255)
                floats(out)[feature * LANES + lane] = value


@inlined_by_size
def _copy_features(source: int, item_bytes: int, first: int, out: int, count: int) -> None:
    if item_bytes == 4:
        store(out + 4 * first, load(source + 4 * first, literally(count)))
    else:
        store(out + 4 * first, bytes_to_unit_range(load_bytes(source + first, literally(count))))


@inlined
def copy_samples(sample_table: int, first: int, samples: int, feature: int, count: int, out: int, pitch: int) -> None:
    """Copy at least 16 features of each sample from the source, which beats transposing another core's tile."""
    item_bytes = int64s(sample_table)[ITEM_BYTES]
    for index in range(samples):
        source = int64s(sample_table)[FIRST_SAMPLE + first + index] + feature * item_bytes
        to = out + index * pitch
        at = 0
        prefetch(source + count * item_bytes + 64)
        prefetch(source + count * item_bytes + 128)
        while at + LANES <= count:
            _copy_features(source, item_bytes, at, to, LANES)
            at = opaque(at + LANES)
        while at < count:
            at = min(at, count - _COPY_WIDTH)
            _copy_features(source, item_bytes, at, to, _COPY_WIDTH)
            at = opaque(at + _COPY_WIDTH)


class UnpackBatch(NamedTuple):
    """The arguments of `unpack_batch`. A task is a tile."""

    tiles: Address
    features: int
    batch: int
    counts: Address
    out: Address  # float32 (steps * batch, features)


@Kernel
def unpack_batch(arguments: Pointer[UnpackBatch], tile: int, tiles: int, step: int) -> None:
    op = arguments[0]
    values = floats(op.tiles + tile * op.features * ROW_BYTES)
    for lane in range(min(LANES, int64s(op.counts)[step] - tile * LANES)):
        out = floats(op.out + 4 * (step * op.batch + tile * LANES + lane) * op.features)
        for feature in range(op.features):
            out[feature] = values[feature * LANES + lane]
