"""A convolution, fused with any max pool and ReLU that follow it."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.dense_matrix import DenseMatrix
from workbench._engines.native.fusion import FusedPool, fused_pool_after
from workbench._engines.native.geometry import origins_and_taps, padded_extents
from workbench._engines.native.lowering.linear import weighted, weighted_backward
from workbench._engines.native.lowering.matmul import (
    forward_cycles,
    indirection_table,
    reordered_gradient,
    reordered_weights,
)
from workbench._engines.native.lowering.pool import emit_max_pool_gradient
from workbench._engines.native.packed import Fields, Matrix
from workbench._engines.native.plan import NATIVE, BatchPlan, Lowered
from workbench._engines.native.stages import MOST_SHARDS
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.shapes import SlidingAxis, round_up
from workbench._graph.store import Buffer
from workbench._kernels.matmul.arguments import Matmul
from workbench._kernels.pooling import conv_pool, conv_pool_backward, small_conv_pool
from workbench._kernels.runtime.buffers import AddressTable, Scratch, zeros
from workbench._kernels.runtime.processor import LANES, REGISTER
from workbench._kernels.runtime.program import KernelCall, task_count
from workbench._kernels.runtime.threads import thread_count
from workbench._kernels.simd.compress import COMPRESS_TABLE
from workbench._ops.linear import Conv

_MOST_WINDOWS = 2**15
"""The most tiles times windows for the argmax kernel. With more, a shard's sums would drift."""
_MOST_SAMPLE_FLOATS = 2**17
_MOST_WEIGHTS = 2**19
_ACTIVE_SHARE = 0.7
"""A cautious guess at the share of the maxima that pass the ReLU."""


class _SampleLayout(NamedTuple):
    """The layout of one padded input with its channels last, and of the vectors that cover a window in it."""

    feature_of: NDArray[np.int32]
    origins: NDArray[np.int32]
    """The byte at which each output position's window begins."""
    offsets: NDArray[np.int64]
    index_of: NDArray[np.int64]
    """For each column, its float among the vectors."""


def _padded_size(floats: int) -> int:
    """A sample's padded size: a spare vector, and an odd number of cache lines, so that all cache sets are used."""
    return (round_up(floats + REGISTER, 16) // 16 | 1) * 16


@lru_cache(maxsize=16)
def _sample_layout(axes: tuple[SlidingAxis, ...], channels: int) -> _SampleLayout:
    extents = padded_extents(axes)
    indices_in_sample = np.arange(math.prod(extents) * channels).reshape(*extents, channels)
    inside = indices_in_sample[tuple(slice(axis.before, axis.before + axis.size) for axis in axes)].ravel()
    feature_of = np.full(_padded_size(indices_in_sample.size), -1, np.int32)
    feature_of[inside] = np.arange(len(inside))
    first_pixels, first_window = origins_and_taps(indices_in_sample, axes)
    origins = first_pixels[..., 0].ravel()
    window = first_window.ravel()
    starts = [0]
    while (column := int(window.searchsorted(starts[-1] + REGISTER))) < len(window):
        starts.append(int(window[column]))
    vector = np.searchsorted(starts, window, "right") - 1
    offsets = np.array(starts + starts[:1] * (-len(starts) % conv_pool_backward.VECTORS), np.int64)
    index_of = vector * REGISTER + window - offsets[vector]
    return _SampleLayout(feature_of, (4 * origins).astype(np.int32), 4 * offsets, index_of)


def _layout_for_argmax_backward(plan: BatchPlan, node: Node, matrix: Matrix, fused: FusedPool) -> _SampleLayout | None:
    """The samples' layout, if a backward pass over each argmax alone is quicker than one over the tiles.

    Like a matrix's layout, the choice follows from the shapes and the mask's density tier alone.
    """
    geometry = matrix.geometry
    floats = math.prod(padded_extents(node.axes)) * matrix.geometry.channels
    if not plan.training or geometry.groups > 1 or plan.tiles * fused.pool.positions > _MOST_WINDOWS:
        return None
    if floats > _MOST_SAMPLE_FLOATS or matrix.mask.size > _MOST_WEIGHTS:
        return None
    layout = _sample_layout(node.axes, geometry.channels)
    has_input_grad = node.inputs[0] is not plan.graph.input
    window = node.positions / fused.pool.positions
    transpose_cost = (1 + has_input_grad) * floats / (fused.pool.positions * geometry.rows)
    active_share = _ACTIVE_SHARE if fused.relu else 1
    argmax_cost = len(layout.offsets) * (1 + 2 * has_input_grad) * active_share + 2 + transpose_cost
    tile_cost = window * (geometry.columns / REGISTER * (1 + has_input_grad) * matrix.relative_cost + 1.5)
    return layout if argmax_cost < tile_cost else None


def _forward(plan: BatchPlan, node: Node, fused: FusedPool, indirection: AddressTable, shared: Fields) -> KernelCall:
    matrix = plan.parameters.matrices[node.name]
    sizes = np.diff(fused.windows.starts)
    geometry = matrix.geometry
    cycles = forward_cycles(plan, matrix)
    rows = geometry.rows
    tasks = task_count(cycles, plan.tiles * fused.pool.positions)
    fields: Fields = matrix.forward() | {"bias": plan.parameters.vector(node.name, Buffer.BIAS)}
    is_short = isinstance(matrix, DenseMatrix) and geometry.columns <= small_conv_pool.MOST_COLUMNS and rows > 1
    if is_short and (sizes == small_conv_pool.MEMBERS).all():
        del fields["weight_of"], fields["tap_columns"]
        small = small_conv_pool.SmallConvMaxPool(indirection, geometry.taps, **fields, **shared)
        return KernelCall(small_conv_pool.small_conv_max_pool, small, tasks, cycles)
    fields |= {"positions": 1, "skips_zeros": plan.training and rows >= 16 and geometry.channels >= 8}
    matmul = Matmul(indirection, geometry.taps, None, 1, rows, 1, padding=indirection.outside, **fields)
    floats = int(sizes.max()) * rows * LANES
    arguments = conv_pool.ConvMaxPool(
        kernel=matrix.matmul.address,
        matmul=KernelCall(matrix.matmul, matmul),
        starts=fused.windows.starts,
        scratch=Scratch(tasks * floats),
        scratch_bytes=4 * floats,
        **shared,
    )
    return KernelCall(conv_pool.conv_max_pool, arguments, tasks, cycles)


@NATIVE.register(Conv)
def _convolution(op: Conv, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    if plan.inspect or (fused := fused_pool_after(plan.graph, node)) is None:
        return weighted(op, node, plan, x)
    plan.fused.update(follower.name for follower in fused.followers)
    matrix = plan.parameters.matrices[node.name]
    windows = fused.windows
    layout = _layout_for_argmax_backward(plan, node, matrix, fused)
    indirection = indirection_table(plan, x.buffer, matrix.geometry.forward, matrix)
    y = plan.buffer(fused.pool.output_shape)
    indices = plan.buffer(fused.pool.output_shape) if plan.training else None
    shared: Fields = {
        "tiles": plan.tiles,
        "positions": node.positions,
        "rows": matrix.geometry.rows,
        "windows": fused.pool.positions,
        "members": windows.members,
        "argmax_codes": windows.members if layout is None else layout.origins[windows.members],
        "fuse_relu": fused.relu is not None,
        "out": y,
        "indices": indices,
    }
    plan.emit(_forward(plan, node, fused, indirection, shared))

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        assert indices is not None
        if layout is not None:
            return _argmax_backward(plan, node, fused, layout, x, (grad.buffer, indices), needs_input_grad)
        _, dy = emit_max_pool_gradient(plan, fused.pool, grad, indices)
        return weighted_backward(plan, node, x, Tiles(dy), needs_input_grad)

    return Tiles(y), backward


def _argmax_backward(
    plan: BatchPlan,
    node: Node,
    fused: FusedPool,
    layout: _SampleLayout,
    x: Tiles,
    pooled: tuple[Scratch, Scratch],
    needs_input_grad: bool,
) -> list[Tiles]:
    """Emit the backward pass that visits each window's argmax alone. `pooled` is the pool's gradient and indices."""
    matrix = plan.parameters.matrices[node.name]
    vectors = len(layout.offsets)
    floats = len(layout.feature_of)
    rows = matrix.geometry.rows
    size = matrix.geometry.rows * vectors * REGISTER
    windows = fused.pool.positions
    groups = plan.tiles * LANES // conv_pool_backward.GROUP
    shards = min(groups, MOST_SHARDS)
    cycles = pooled[0].size * vectors * (1 + 2 * needs_input_grad)
    tasks = task_count(cycles, min(shards, 2 * thread_count()))  # Each has its own scratch, which should stay cached.
    pooled_floats = _padded_size(windows * rows) if needs_input_grad else 0
    group_floats = conv_pool_backward.GROUP * (floats + 2 * pooled_floats)
    list_floats = rows * (conv_pool_backward.LIST_FLOATS + 2)
    scratch_floats = round_up(group_floats + list_floats, 16)
    arguments = conv_pool_backward.ConvMaxPoolGradient(
        *(x.buffer, math.prod(node.input_shape), *pooled, rows, windows, groups, shards, layout.feature_of, floats),
        *(zeros(LANES), layout.offsets, vectors, COMPRESS_TABLE, Scratch(tasks * scratch_floats), 4 * scratch_floats),
    )
    call = KernelCall(conv_pool_backward.conv_max_pool_gradient, arguments, tasks, cycles)
    plan.emit(call)
    index_of = np.add.outer(np.arange(rows) * vectors * REGISTER, layout.index_of).astype(np.int32)
    if plan.trains(node):
        last_lane = (layout.index_of % REGISTER).max()
        is_narrow = vectors == conv_pool_backward.VECTORS and last_lane < conv_pool_backward.NARROW
        sums = reordered_gradient(plan, node, index_of, size, shards)
        call.set(sums=sums, narrow=is_narrow)
        if Buffer.BIAS in node.parameter_shapes:
            bias = plan.allocate_gradient(node.name, Buffer.BIAS, shards)
            call.set(bias_grads=bias, bias_shard_bytes=bias[0].nbytes)
    if not needs_input_grad:
        return []
    matrix.prepare_backward()
    weights = reordered_weights(plan, matrix, index_of, size)
    dx = plan.buffer(node.input_shape)
    argmax_codes = layout.origins[fused.windows.members]
    call.set(
        weights=weights, starts=fused.windows.starts, argmax_codes=argmax_codes, pooled_floats=pooled_floats, dx=dx
    )
    return [Tiles(dx, fuse_relu_gradient=lambda relu_output: call.set(relu_output=relu_output))]
