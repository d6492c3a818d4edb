"""The layers with weights, for one sample."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench._engines.native.geometry import geometry_of, origins_and_taps, padded_extents
from workbench._engines.native.single.plan import SINGLE, SamplePlan, Values, positions_in
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, round_up
from workbench._graph.store import Buffer, Floats, Ints
from workbench._kernels.layers import single, single_conv
from workbench._kernels.runtime.buffers import zeros
from workbench._kernels.runtime.processor import REGISTER
from workbench._kernels.simd.compress import COMPRESS_LANES, COMPRESS_TABLE
from workbench._ops.activations import ReLU, ReLU6
from workbench._ops.linear import Conv, ConvTranspose, Dense, Weighted
from workbench._ops.pool import Maximizing

_DENSE_FROM = 0.15
"""The density from which a vector of neighbouring rows beats looking up each input."""

Tables = dict[str, Any]


def _aligned(array: Floats, size: int = 0) -> Floats:
    copy = zeros(max(array.size, size, 1))
    copy[: array.size] = array.ravel()
    return copy


def _tables(plan: SamplePlan, node: Node, pack: Callable[[Floats, Floats], Tables]) -> Tables:
    """A layer's packed weights, which are packed on first use."""
    if node.name not in plan.tables:
        store = plan.params[node.name]
        rows = node.output_shape[-1]
        bias = store[Buffer.BIAS] if Buffer.BIAS in node.parameter_shapes else np.zeros(rows, np.float32)
        plan.tables[node.name] = pack(store[Buffer.WEIGHTS].reshape(rows, -1), bias)
    return dict(plan.tables[node.name])


def _in_blocks(weights: Floats, bias: Floats) -> Tables:
    """Pack weights for `dense_gemv`."""
    rows = round_up(len(weights), single.NARROW)
    padded = np.pad(weights, [(0, rows - len(weights)), (0, 0)])
    wide = rows - rows % single.WIDE
    parts = (padded[:wide], single.WIDE), (padded[wide:], single.NARROW)
    blocks = [part.reshape(-1, size, weights.shape[1]).transpose(0, 2, 1).ravel() for part, size in parts]
    return {"rows": rows, "weights": _aligned(np.concatenate(blocks)), "bias": _aligned(bias, rows)}


def _in_slices(weights: Floats, bias: Floats) -> Tables:
    """Pack weights for `sparse_gemv`."""
    lengths = np.count_nonzero(weights, axis=1)
    count = round_up(len(weights), single.SLICE)
    order = np.argsort(-lengths, kind="stable")
    starts = np.concatenate([[0], np.cumsum(lengths[order][:: single.SLICE])], dtype=np.int64)
    ranks, columns = np.nonzero(weights[order])
    nth = np.arange(len(ranks)) - np.searchsorted(ranks, ranks)
    slots = (starts[ranks // single.SLICE] + nth) * single.SLICE + ranks % single.SLICE
    values = zeros(max(1, starts[-1] * single.SLICE))
    column_of = np.zeros(len(values), np.int32)
    values[slots] = weights[order[ranks], columns]
    column_of[slots] = columns
    tables = {"slices": len(starts) - 1, "starts": starts, "weights": values, "column_of": column_of}
    return tables | {"row_of": np.r_[order, len(order) : count].astype(np.int32), "bias": _aligned(bias[order], count)}


def _pack_dense(weights: Floats, bias: Floats) -> Tables:
    lengths = np.count_nonzero(weights, axis=1)
    is_sparse = lengths.sum() < _DENSE_FROM * weights.size and lengths.max() <= single.MOST_TERMS
    return (_in_slices if is_sparse else _in_blocks)(weights, bias)


@SINGLE.register(Dense)
def _dense(op: Dense, node: Node, plan: SamplePlan, x: Values) -> Values:
    tables = _tables(plan, node, _pack_dense)
    columns = node.input_shape[-1]
    arrays: Tables = {"x": x.array, "out": plan.buffer(node.output_shape)}
    if "slices" in tables:
        return plan.emit(single.sparse_gemv, single.SparseGemv(**tables, **arrays))
    lists: Tables = {"compress_table": COMPRESS_TABLE, "scratch": zeros(2 * (columns + COMPRESS_LANES))}
    return plan.emit(single.dense_gemv, single.DenseGemv(columns=columns, **tables, **lists, **arrays))


def _windows(plan: SamplePlan, node: Node, x: Floats) -> tuple[Floats, Ints, Ints]:
    """An array in which all windows are alike, where each begins in it, and how far from there each tap lies."""
    inputs = positions_in(node.input_shape)
    channels = node.input_shape[-1]
    if isinstance(node.op, ConvTranspose):
        reads = geometry_of(node).forward.positions[..., None]
        copies = np.where(reads == OUTSIDE, OUTSIDE, reads * channels + np.arange(channels))
        starts = positions_in(copies.shape)[..., 0]
        return plan.gathered(x, copies), starts[:, 0], starts[0]
    margins = [
        (axis.before, size - axis.before - axis.size)
        for axis, size in zip(node.axes, padded_extents(node.axes), strict=True)
    ]
    padded = np.pad(inputs, [*margins, (0, 0)], constant_values=OUTSIDE)
    origins, taps = origins_and_taps(positions_in(padded.shape)[..., 0], node.axes)
    return x if padded.shape == inputs.shape else plan.gathered(x, padded), origins.ravel(), taps.ravel()


def _pack_filters(node: Node, taps: Ints, weights: Floats, bias: Floats) -> Tables:
    """Pack weights for `convolve`."""
    geometry = geometry_of(node)
    registers = math.ceil(len(weights) / REGISTER)
    is_dense = geometry.groups == 1 and np.count_nonzero(weights) >= _DENSE_FROM * weights.size
    width = single_conv.PAIR if is_dense and registers % 2 == 0 else REGISTER
    blocks = math.ceil(len(weights) / width)
    depthwise = geometry.groups == geometry.channels == geometry.rows
    flat = np.flatnonzero(weights).astype(np.int32)
    row, tap, channel = geometry.locate(flat)
    block, lane = np.divmod(row.astype(np.int64), width)
    columns = geometry.taps * geometry.channels
    keys = block * columns + tap * geometry.channels + (block * width if depthwise else channel)
    follows_relu = isinstance(node.inputs[0].op, ReLU | ReLU6 | Maximizing)
    skips_input_zeros = (
        follows_relu and width == single_conv.PAIR and geometry.channels % COMPRESS_LANES == 0 and geometry.rows > width
    )
    entries, entry = (np.arange(blocks * columns), keys) if skips_input_zeros else np.unique(keys, return_inverse=True)
    values = zeros(max(1, len(entries)), width)
    values[entry, lane] = weights.take(flat)
    tap_of, channel_of = np.divmod(entries % columns, geometry.channels)
    starts = np.searchsorted(entries, np.arange(blocks + 1) * columns).astype(np.int64)
    tables = {"starts": starts, "offsets": 4 * np.append(taps[tap_of] + channel_of, 0), "weights": values}
    return tables | {
        "rows": geometry.rows,
        "width": width,
        "bias": _aligned(bias, blocks * width),
        "depthwise": depthwise,
        "compress_table": COMPRESS_TABLE if skips_input_zeros else None,
    }


@SINGLE.register(Conv, ConvTranspose)
def _convolution(op: Weighted, node: Node, plan: SamplePlan, x: Values) -> Values:
    padded, origins, taps = _windows(plan, node, x.array)
    tables = _tables(plan, node, lambda weights, bias: _pack_filters(node, taps, weights, bias))
    arrays: Tables = {
        "origins": 4 * np.pad(origins, (0, single_conv.PIXELS), "edge"),
        "x": padded,
        "out": plan.buffer(node.output_shape),
    }
    if tables["compress_table"] is not None:
        arrays["scratch"] = zeros(2 * (tables["starts"][1] + COMPRESS_LANES))
    return plan.emit(single_conv.convolve, single_conv.Convolution(positions=len(origins), **tables, **arrays))
