"""A convolution, fused with any max pool and ReLU that follow it."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.dense_matrix import DenseMatrix
from workbench._engines.native.lowering.linear import weighted, weighted_backward
from workbench._engines.native.lowering.pool import unpooled
from workbench._engines.native.lowering.products import forward_cycles, sources_of
from workbench._engines.native.packed import Fields, Matrix
from workbench._engines.native.plan import MOST_SHARDS, NATIVE, Lowered, Plan
from workbench._engines.native.shortcuts import Pooled, pooled_after
from workbench._engines.native.tiles import Tiles
from workbench._engines.native.wiring import origins_and_taps, padded_extents
from workbench._graph.node import Node
from workbench._graph.shapes import SlidingAxis, round_up
from workbench._graph.store import Buffer
from workbench._kernels.matmul.linear import Product
from workbench._kernels.pooling import conv_pool, conv_pool_backward, conv_pool_registers
from workbench._kernels.runtime.buffers import AddressTable, Scratch, zeros
from workbench._kernels.runtime.processor import LANES, REGISTER
from workbench._kernels.runtime.program import Call, task_count
from workbench._kernels.runtime.threads import thread_count
from workbench._kernels.simd.nonzeros import SIFTINGS
from workbench._ops.linear import Conv

_MOST_PLACES = 2**15
"""The most tiles times windows for the argmax kernel. With more, a shard's sums would drift."""
_MOST_SAMPLE_FLOATS = 2**17
_MOST_WEIGHTS = 2**19
_WINNERS_ALIVE = 0.7
"""A cautious guess at the share of the maxima that pass the ReLU."""


class _Sample(NamedTuple):
    """The layout of one padded input with its channels last, and of the vectors that cover a window in it."""

    feature_of: NDArray[np.int32]
    origins: NDArray[np.int32]
    """The byte at which each output position's window begins."""
    offsets: NDArray[np.int64]
    place_of: NDArray[np.int64]
    """For each column, its float among the vectors."""


def _spaced(floats: int) -> int:
    """A sample's padded size: a spare vector, and an odd number of cache lines, so that all cache sets are used."""
    return (round_up(floats + REGISTER, 16) // 16 | 1) * 16


@lru_cache(maxsize=16)
def _sample(axes: tuple[SlidingAxis, ...], channels: int) -> _Sample:
    extents = padded_extents(axes)
    places = np.arange(math.prod(extents) * channels).reshape(*extents, channels)
    inside = places[tuple(slice(axis.before, axis.before + axis.size) for axis in axes)].ravel()
    feature_of = np.full(_spaced(places.size), -1, np.int32)
    feature_of[inside] = np.arange(len(inside))
    first_pixels, first_window = origins_and_taps(places, axes)
    origins = first_pixels[..., 0].ravel()
    window = first_window.ravel()
    starts = [0]
    while (column := int(window.searchsorted(starts[-1] + REGISTER))) < len(window):
        starts.append(int(window[column]))
    vector = np.searchsorted(starts, window, "right") - 1
    offsets = np.array(starts + starts[:1] * (-len(starts) % conv_pool_backward.VECTORS), np.int64)
    return _Sample(
        feature_of, (4 * origins).astype(np.int32), 4 * offsets, vector * REGISTER + window - offsets[vector]
    )


def _sample_if_quicker(plan: Plan, node: Node, matrix: Matrix, block: Pooled) -> _Sample | None:
    """The samples' layout, if a backward pass over each argmax alone is quicker than one over the tiles.

    Like a matrix's layout, the choice follows from the shapes and the mask's density tier alone.
    """
    wiring = matrix.wiring
    floats = math.prod(padded_extents(node.axes)) * matrix.wiring.channels
    if not plan.training or wiring.groups > 1 or plan.tiles * block.pool.positions > _MOST_PLACES:
        return None
    if floats > _MOST_SAMPLE_FLOATS or matrix.mask.size > _MOST_WEIGHTS:
        return None
    sample = _sample(node.axes, wiring.channels)
    goes_on = node.inputs[0] is not plan.graph.input
    window = node.positions / block.pool.positions
    turning = (1 + goes_on) * floats / (block.pool.positions * wiring.rows)
    by_winners = len(sample.offsets) * (1 + 2 * goes_on) * (_WINNERS_ALIVE if block.relu else 1) + 2 + turning
    by_tiles = window * (wiring.columns / REGISTER * (1 + goes_on) * matrix.effort + 1.5)
    return sample if by_winners < by_tiles else None


def _forward(plan: Plan, node: Node, block: Pooled, sources: AddressTable, shared: Fields) -> Call:
    matrix = plan.parameters.matrices[node.name]
    sizes = np.diff(block.windows.starts)
    wiring = matrix.wiring
    cycles = forward_cycles(plan, matrix)
    rows = wiring.rows
    tasks = task_count(cycles, plan.tiles * block.pool.positions)
    fields: Fields = matrix.forward() | {"bias": plan.parameters.vector(node.name, Buffer.BIAS)}
    is_short = isinstance(matrix, DenseMatrix) and wiring.columns <= conv_pool_registers.MOST_COLUMNS and rows > 1
    if is_short and (sizes == conv_pool_registers.MEMBERS).all():
        del fields["weight_of"]
        small = conv_pool_registers.FirstPooled(sources, wiring.taps, **fields, **shared)
        return Call(conv_pool_registers.first_pooled, small, tasks, cycles)
    fields |= {"positions": 1, "skips_zeros": plan.training and rows >= 16 and wiring.channels >= 8}
    product = Product(sources, wiring.taps, None, 1, rows, 1, padding=sources.outside, **fields)
    floats = int(sizes.max()) * rows * LANES
    arguments = conv_pool.PooledProduct(
        kernel=matrix.product.address,
        product=Call(matrix.product, product),
        starts=block.windows.starts,
        scratch=Scratch(tasks * floats),
        scratch_bytes=4 * floats,
        **shared,
    )
    return Call(conv_pool.pooled_product, arguments, tasks, cycles)


@NATIVE.register(Conv)
def _convolution(op: Conv, node: Node, plan: Plan, x: Tiles) -> Lowered:
    if plan.inspect or (block := pooled_after(plan.graph, node)) is None:
        return weighted(op, node, plan, x)
    plan.fused.update(follower.name for follower in block.followers)
    matrix = plan.parameters.matrices[node.name]
    windows = block.windows
    sample = _sample_if_quicker(plan, node, matrix, block)
    sources = sources_of(plan, matrix, x.buffer, matrix.wiring.forward)
    y = plan.buffer(block.pool.output_shape)
    indices = plan.buffer(block.pool.output_shape) if plan.training else None
    shared: Fields = {
        "tiles": plan.tiles,
        "positions": node.positions,
        "rows": matrix.wiring.rows,
        "windows": block.pool.positions,
        "members": windows.members,
        "marks": windows.members if sample is None else sample.origins[windows.members],
        "rectify": block.relu is not None,
        "out": y,
        "indices": indices,
    }
    plan.emit(_forward(plan, node, block, sources, shared))

    def backward(grad: Tiles, wanted: bool) -> list[Tiles]:
        assert indices is not None
        if sample is not None:
            return _by_winners(plan, node, block, sample, x, (grad.buffer, indices), wanted)
        _, dy = unpooled(plan, block.pool, grad, indices)
        return weighted_backward(plan, node, x, sources, Tiles(dy), wanted)

    return Tiles(y), backward


def _by_winners(
    plan: Plan, node: Node, block: Pooled, sample: _Sample, x: Tiles, routed: tuple[Scratch, Scratch], wanted: bool
) -> list[Tiles]:
    """Emit the backward pass that visits each window's argmax alone. `pooled` is the pool's gradient and indices."""
    matrix = plan.parameters.matrices[node.name]
    vectors = len(sample.offsets)
    floats = len(sample.feature_of)
    rows = matrix.wiring.rows
    size = matrix.wiring.rows * vectors * REGISTER
    windows = block.pool.positions
    groups = plan.tiles * LANES // conv_pool_backward.GROUP
    shards = min(groups, MOST_SHARDS)
    cycles = routed[0].size * vectors * (1 + 2 * wanted)
    tasks = task_count(cycles, min(shards, 2 * thread_count()))  # Each has its own scratch, which should stay cached.
    winner_floats = _spaced(windows * rows) if wanted else 0
    group_floats = conv_pool_backward.GROUP * (floats + 2 * winner_floats)
    list_floats = rows * (conv_pool_backward.LIST_FLOATS + 2)
    own = round_up(group_floats + list_floats, 16)
    arguments = conv_pool_backward.PooledGradient(
        *(x.buffer, math.prod(node.input_shape), *routed, rows, windows, groups, shards, sample.feature_of, floats),
        *(zeros(LANES), sample.offsets, vectors, SIFTINGS, Scratch(tasks * own), 4 * own),
    )
    call = Call(conv_pool_backward.pooled_gradient, arguments, tasks, cycles)
    plan.emit(call)
    place_of = np.add.outer(np.arange(rows) * vectors * REGISTER, sample.place_of).astype(np.int32)

    def rearranging(packed: object, by_vector: object, shards: int = 1) -> conv_pool_backward.Rearranging:
        return conv_pool_backward.Rearranging(packed, matrix.counts, matrix.flat, place_of, by_vector, size, shards)

    if plan.trains(node):
        is_narrow = (
            vectors == conv_pool_backward.VECTORS and (sample.place_of % REGISTER).max() < conv_pool_backward.NARROW
        )
        sums = zeros(shards, size)
        call.set(sums=sums, narrow=is_narrow)
        if Buffer.BIAS in node.parameter_shapes:
            bias = plan.gradient_of(node.name, Buffer.BIAS, shards)
            call.set(bias_grads=bias, bias_shard_bytes=bias[0].nbytes)
        collecting = rearranging(plan.gradient_of(node.name, Buffer.WEIGHTS), sums, shards)
        plan.emit(
            Call.split(conv_pool_backward.collect_gradients, collecting, cycles=2 * shards * matrix.entries, most=rows)
        )
    if not wanted:
        return []
    weights = zeros(size)
    dx = plan.buffer(node.input_shape)
    plan.phases[0].append(Call(conv_pool_backward.spread_weights, rearranging(matrix.values, weights)))
    marks = sample.origins[block.windows.members]
    call.set(weights=weights, starts=block.windows.starts, marks=marks, winner_floats=winner_floats, dx=dx)
    return [Tiles(dx, gate=lambda rectified: call.set(dx_gate=rectified))]
