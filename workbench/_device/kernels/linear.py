"""The kernels of dense layers and convolutions, in matrix.c and convolution.c.

Each is a driver, which walks over the output's pixels, with a product, which multiplies weights in one layout.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench._device.calls import (
    Argument,
    Array,
    FunctionCall,
    Kernel,
    Scratch,
    Step,
    Struct,
    Tensor,
    Work,
    tensors_of,
)
from workbench._device.fusion import FusedLayer, window_size
from workbench._device.kernels.weights import LONGEST_SPARSE_ROW, DenseWeights, SparseWeights
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, round_up
from workbench._graph.store import Doubles
from workbench._ops.linear import ConvTranspose, Weighted
from workbench._quant.formats import LARGEST_PAIRED_ROW, largest_row_norm

_Weights = DenseWeights | SparseWeights
_FEWEST_OF_8_PIXELS = 3
_POOLS_OF_8_PIXELS = (2, 4, 8)
_CONTEXT_BYTES_PER_TAP = 36
"""Four pointers of up to 8 bytes, and an offset."""


class _Linear:
    """What the kernels need to know of a layer with weights."""

    def __init__(self, layer: FusedLayer) -> None:
        node = layer.node
        weights = layer.constants.weights
        self.taps = window_size(node)
        self.is_vector = (
            node.positions == 1
            and math.prod(node.input_shape[:-1]) == self.taps
            and not any(axis.reads_padding for axis in node.axes)
        )
        """Whether its one window is its whole input, as in a dense layer."""
        self.is_depthwise = node.is_depthwise and not layer.writes_int16 and not self.is_vector
        self.dense = DenseWeights(weights) if node.groups == 1 else None
        sparse = SparseWeights(node, weights)
        self.sparse = sparse if sparse.lengths.max() <= LONGEST_SPARSE_ROW else None
        self.by_tap = SparseWeights(node, weights, by_tap=True) if self.is_depthwise else None
        if node.groups > 1 and (self.by_tap or sparse).lengths.max() > LONGEST_SPARSE_ROW:
            raise ValueError(
                f"layer {node.name!r} has groups, and over the limit of {LONGEST_SPARSE_ROW:,} weights a filter"
            )
        self.requants = Array("requants", "Requant", len(weights), 8, partial(_requants_text, layer))


def _requants_text(layer: FusedLayer) -> list[list[str]]:
    """Each row's bias and multiplier. The kernels multiply raw inputs, so the bias takes off their zero point."""
    weights, bias, multiplier = layer.constants
    row_sums = weights.reshape(len(weights), -1).sum(axis=1, dtype=np.int64)
    bias = bias - layer.input_zero_points[0] * row_sums
    return [[f"{{{b}, {m}}}" for b, m in zip(bias.tolist(), multiplier.tolist(), strict=True)]]


def _dense(layer: FusedLayer) -> DenseWeights | None:
    return layer.analysis(_Linear).dense


def _sparse(layer: FusedLayer) -> SparseWeights | None:
    return layer.analysis(_Linear).sparse


def _by_tap(layer: FusedLayer) -> SparseWeights | None:
    return layer.analysis(_Linear).by_tap


class _Product(NamedTuple):
    """A C function that multiplies a matrix by the windows of one pixel or of several."""

    function: str
    weights: Callable[[FusedLayer], _Weights | None]
    """Lays out a layer's weights, or gives None if the layout cannot hold them."""
    counts: Callable[[Any], dict[str, int]]
    """Gives its work in one call on such weights."""

    def laid_out(self, layer: FusedLayer) -> _Weights:
        weights = self.weights(layer)
        assert weights is not None
        return weights

    def work(self, weights: _Weights, calls: int, **more: int) -> Work:
        counts = {"calls": 1} | self.counts(weights) | more
        return {self.function: {name: calls * count for name, count in counts.items()}}


def _loop_counts(rows: int, length: int, unrolled: int) -> dict[str, int]:
    """The rounds and the starts of an unrolled loop over each row, and of the loop over what that leaves."""
    rounds, tail = divmod(length, unrolled)
    return {
        "unrolled_rounds": rows * rounds,
        "unrolled_loops": rows * bool(rounds),
        "tail_rounds": rows * tail,
        "tail_loops": rows * bool(tail),
    }


def _matvec_dense_counts(weights: DenseWeights) -> dict[str, int]:
    pairs = -(-weights.rows // 2)
    return {"row_pairs": pairs} | _loop_counts(pairs, weights.columns, 8)


def _matvec_dense_small_counts(weights: DenseWeights) -> dict[str, int]:
    return {"rows": weights.rows} | _loop_counts(weights.rows, weights.columns, 4)


def _matvec_sparse_counts(weights: SparseWeights) -> dict[str, int]:
    rounds, tails = np.divmod(weights.lengths, 4)
    return {
        "rows": weights.rows,
        "unrolled_rounds": int(rounds.sum()),
        "unrolled_loops": int(np.count_nonzero(rounds)),
        "tail_rounds": int(tails.sum()),
        "tail_loops": int(np.count_nonzero(tails)),
    }


_MATVECS = [
    _Product("matvec_dense", _dense, _matvec_dense_counts),
    _Product("matvec_dense_small", _dense, _matvec_dense_small_counts),
    _Product("matvec_sparse", _sparse, _matvec_sparse_counts),
]
_MATMULS_8_PIXELS = [
    _Product("matmul_8_pixels_dense", _dense, lambda it: {"weights": it.rows * it.columns, "rows": it.rows}),
    _Product(
        "matmul_8_pixels_sparse",
        _sparse,
        lambda it: {"entries": it.entries, "nonempty_rows": it.nonempty_rows, "rows": it.rows},
    ),
]
_DEPTHWISE = _Product(
    "depthwise_4_pixels",
    _by_tap,
    lambda it: {"rows": it.rows, "entries": it.entries, "nonempty_rows": it.nonempty_rows},
)


def _matrix_fields(layer: FusedLayer, weights: _Weights) -> list[int]:
    return [weights.rows, weights.columns, int(layer.writes_int16)]


def _is_vector(layer: FusedLayer) -> bool:
    return layer.analysis(_Linear).is_vector


def _fully_connected(product: _Product, layer: FusedLayer) -> Step:
    weights = product.laid_out(layer)
    array = weights.array
    shape = Struct("shape", "Matrix", _matrix_fields(layer, weights))
    arguments: list[Argument] = [shape, array, layer.analysis(_Linear).requants, *tensors_of(layer.node)]
    return Step([FunctionCall(product.function, arguments, product.work(weights, 1))], array, weights.name)


def _conv_1_pixel(product: _Product, layer: FusedLayer) -> Step:
    weights = product.laid_out(layer)
    pixels = layer.node.positions
    taps = layer.analysis(_Linear).taps
    work = product.work(weights, pixels)
    work["conv_1_pixel"] = {"calls": 1, "pixels": pixels, "taps": pixels * taps, "inputs": pixels * weights.columns}
    return _convolution("conv_1_pixel", layer, weights, work, pixels, weights.columns, product=product.function)


def _conv_depthwise(product: _Product, layer: FusedLayer) -> Step:
    weights = product.laid_out(layer)
    tiles = -(-layer.node.positions // 4)
    work: Work = {"conv_depthwise": {"calls": 1, "tiles": tiles}, **product.work(weights, tiles)}
    return _convolution("conv_depthwise", layer, weights, work, 4 * tiles, 0)


def _can_pair(layer: FusedLayer) -> bool:
    """Whether two pixels' sums are sure to fit one 64-bit accumulator."""
    weights = layer.constants.weights
    is_short = 127 * weights[0].size <= LARGEST_PAIRED_ROW
    return not layer.is_unpaired and (is_short or largest_row_norm(weights) <= LARGEST_PAIRED_ROW)


def _takes_8_pixels(layer: FusedLayer) -> bool:
    if layer.writes_int16 or layer.node.is_depthwise or layer.node.positions < _FEWEST_OF_8_PIXELS:
        return False
    return layer.analysis(_can_pair)


def _conv_8_pixels(product: _Product, layer: FusedLayer) -> Step:
    node = layer.node
    weights = product.laid_out(layer)
    pool = layer.pool.node if layer.pool and window_size(layer.pool.node) in _POOLS_OF_8_PIXELS else None
    tiles = -(-_pixel_count(node, pool) // 8)
    halves = 2 * tiles
    work = product.work(weights, tiles, unpooled_rows=0 if pool else weights.rows)
    work["conv_8_pixels"] = {"calls": 1, "tiles": tiles}
    work["im2col_4_pixels"] = {
        "calls": halves,
        "taps": halves * layer.analysis(_Linear).taps,
        "columns": halves * weights.columns,
    }
    scratch = 16 * weights.columns + 8  # The spare half column is where `im2col_4_pixels` stops.
    # Eight pixels are read before they are written, so a 1 x 1 convolution that does not widen never overtakes itself.
    in_place = not pool and _is_pointwise(node) and weights.rows <= node.input_shape[-1]
    return _convolution(
        "conv_8_pixels",
        layer,
        weights,
        work,
        8 * tiles,
        scratch,
        product=product.function,
        pool=pool,
        in_place=in_place,
    )


def _pixel_count(node: Node, pool: Node | None) -> int:
    """The output pixels that a convolution works out. With a pool, those are only the ones in its windows."""
    return pool.positions * window_size(pool) if pool else node.positions


def _is_pointwise(node: Node) -> bool:
    return all((it.kernel, it.stride, it.before, it.after) == (1, 1, 0, 0) for it in node.axes)


def _convolution(
    driver: str,
    layer: FusedLayer,
    weights: _Weights,
    work: Work,
    tiled_pixels: int,
    scratch_bytes: int,
    *,
    product: str | None = None,
    pool: Node | None = None,
    in_place: bool = False,
) -> Step:
    """The call of a driver that works out `tiled_pixels` pixels: the layer's, rounded up to whole tiles."""
    node = layer.node
    linear = layer.analysis(_Linear)
    channels = node.input_shape[-1]
    window = window_size(pool) if pool else 1
    pool_widths = [it.kernel for it in pool.axes] if pool else [1] * len(node.axes)
    axes = [[1, 1, 1, 1, 1, 0, 1]] * (3 - len(node.axes)) + [
        [it.size, outputs, it.kernel, it.stride, it.dilation, it.before, width]
        for it, outputs, width in zip(node.axes, (pool or node).output_shape, pool_widths, strict=False)
    ]
    fields = [_matrix_fields(layer, weights), channels, linear.taps, _pixel_count(node, pool), window, axes]
    finder, finding = _tap_finder(layer, pool, tiled_pixels)
    array = weights.array
    arguments: list[Argument] = [
        Struct("shape", "Convolution", fields),
        array,
        linear.requants,
        Tensor(node.inputs[0].name),
        Tensor((pool or node).name),
        layer.input_zero_points[0],
        Scratch(_CONTEXT_BYTES_PER_TAP * linear.taps + round_up(channels, 4) + scratch_bytes),
        finder,
        *([product] if product else []),
    ]
    work = {**work, "init_context": {"calls": 1, "taps": linear.taps, "channels": channels}, **finding}
    written = tiled_pixels // window * weights.rows
    return Step([FunctionCall(driver, arguments, work)], array, weights.name, written, in_place, pool)


def _interior(layer: FusedLayer) -> list[range]:
    """The outputs along each axis whose windows read no padding."""
    return [
        range(-(-it.before // it.stride), (it.size + it.before - it.reach) // it.stride + 1) for it in layer.node.axes
    ]


def _transposed_shares(layer: FusedLayer) -> Doubles:
    """The share of the taps that are still inside the input after each axis, from the last."""
    shares = [(axis.members() != OUTSIDE).mean() for axis in layer.node.axes[::-1]]
    return np.asarray(np.cumprod([*shares, 1, 1]))


def _tap_finder(layer: FusedLayer, pool: Node | None, calls: int) -> tuple[str, Work]:
    """The function that finds the inputs under a pixel's taps, and its work in that many calls."""
    node = layer.node
    taps = layer.analysis(_Linear).taps
    if not pool and _is_pointwise(node):
        return "find_taps_pointwise", {"find_taps_pointwise": {"calls": calls}}
    if isinstance(node.op, ConvTranspose):
        # It gives up on a tap at the first axis along which the tap is outside.
        inside = calls * taps * layer.analysis(_transposed_shares)
        counts = {"calls": calls, "taps": calls * taps, "further_axes": inside[0] + inside[1], "inside_taps": inside[2]}
        return "find_taps_transposed", {"find_taps_transposed": counts}
    ends = [it.outputs * it.kernel for it in pool.axes] if pool else node.output_shape[:-1]
    spans = list(zip(layer.analysis(_interior), ends, strict=True))
    interior = math.prod(len(range(span.start, min(span.stop, end))) for span, end in spans)
    if all(end - 1 in span for span, end in spans):  # The last pixel is repeated to fill its tile.
        interior += calls - math.prod(ends)
    border = calls - interior
    depth, height, _ = [1] * (3 - len(node.axes)) + [it.kernel for it in node.axes]
    return "find_taps", {
        "find_taps": {"calls": calls, "interior_pixels": interior, "interior_taps": interior * taps},
        "find_taps_at_border": {
            "calls": border,
            "planes": border * depth,
            "lines": border * depth * height,
            "taps": border * taps,
        },
    }


def _kernels(
    driver: Callable[[_Product, FusedLayer], Step], products: list[_Product], takes: Callable[[FusedLayer], bool]
) -> list[Kernel]:
    """A kernel for the driver with each product."""

    def takes_with(product: _Product, layer: FusedLayer) -> bool:
        return takes(layer) and product.weights(layer) is not None

    name = driver.__name__.lstrip("_")
    return [
        Kernel(f"{name}/{it.function}", (Weighted,), partial(driver, it), partial(takes_with, it)) for it in products
    ]


KERNELS = (
    *_kernels(_fully_connected, _MATVECS, _is_vector),
    *_kernels(_conv_depthwise, [_DEPTHWISE], lambda layer: layer.node.is_depthwise),
    *_kernels(_conv_8_pixels, _MATMULS_8_PIXELS, _takes_8_pixels),
    *_kernels(_conv_1_pixel, _MATVECS, lambda layer: not _is_vector(layer)),
)
