"""The C for layers with weights: which form each takes, and which kernel."""

import math

import numpy as np
from numpy.typing import NDArray

from workbench._deploy.c.calls import Argument, Call, Constant, Output, Scratch, Step, Work, integer_rows, outputs_of
from workbench._deploy.integers import IntegerModel
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, round_up
from workbench._ops.linear import ConvTranspose, Weighted
from workbench._ops.pool import MaxPool

_LONGEST_GAP = 255
_MOST_ENTRIES = 2**15 - 1
_MOST_PAIRED = 2**15 - 1
"""The magnitudes of a row's weights, if two pixels are to share a word."""
_SPARSE_BELOW = {"product": 0.3, "eightfold": 0.5}
"""The share of entries from which the dense form is as quick, or as small."""
_FEWEST_PIXELS = 3


class _Rows:
    """A layer's matrix, and the entries that it has in the sparse form."""

    def __init__(self, node: Node, weights: NDArray[np.int8], *, by_tap: bool) -> None:
        """A grouped layer's columns are all the channels of each tap, unless `by_tap`: then they are just the taps."""
        self.matrix = weights.reshape(len(weights), -1)
        self.count, self.columns = self.matrix.shape
        flat = np.flatnonzero(self.matrix != 0)
        self._row, column = np.divmod(flat, self.columns)
        self._weight = self.matrix.take(flat)
        if node.groups > 1 and not by_tap:
            tap, channel = np.divmod(column, weights.shape[-1])
            column = tap * node.input_shape[-1] + self._row // (self.count // node.groups) * weights.shape[-1] + channel
            self.columns *= node.groups
        self._gap = np.where(np.diff(self._row, prepend=-1) > 0, column, np.diff(column, prepend=0))
        self._fillers = np.maximum(self._gap - 1, 0) // _LONGEST_GAP
        self.lengths = np.bincount(self._row, self._fillers + 1, self.count).astype(np.int64)
        self.entries = int(self.lengths.sum())
        self._must_be_sparse = node.groups > 1
        if self._must_be_sparse and self.lengths.max() > _MOST_ENTRIES:
            raise ValueError(
                f"layer {node.name!r} has groups, and over the limit of {_MOST_ENTRIES:,} weights a filter"
            )

    @property
    def can_pair(self) -> bool:
        return bool(np.abs(self.matrix).sum(axis=1, dtype=np.int64).max() <= _MOST_PAIRED)

    def is_sparse(self, kernel: str) -> bool:
        pays = self.entries + self.count < _SPARSE_BELOW[kernel] * self.matrix.size
        return self._must_be_sparse or (pays and self.lengths.max() <= _MOST_ENTRIES)

    def constant(self, *, sparse: bool) -> Constant:
        if not sparse:
            return Constant("weights", "int8_t", self.matrix.ravel(), np.full(self.count, self.columns))
        table = np.tile(np.array([_LONGEST_GAP, 0], np.int32), (self.entries + self.count, 1))
        places = np.cumsum(self._fillers + 1) + self._row
        table[places, 0], table[places, 1] = self._gap - _LONGEST_GAP * self._fillers, self._weight
        return Constant("weights", "Entry", table, self.lengths + 1)

    def product(self, times: int) -> tuple[str, Constant, Work]:
        """The kernel that multiplies it by a vector, that many times."""
        if sparse := self.is_sparse("product"):
            counts = [1, self.count, int((self.lengths // 4).sum()), int((self.lengths % 4).sum())]
        else:
            pairs = -(-self.count // 2)
            counts = [1, pairs, pairs * (self.columns // 8), pairs * (self.columns % 8)]
        kernel = "sparse_product" if sparse else "dense_product"
        return kernel, self.constant(sparse=sparse), {kernel: tuple(times * count for count in counts)}

    def eightfold(self, times: int, window: int) -> tuple[str, Constant, Work]:
        sparse = self.is_sparse("eightfold")
        kernel, terms = ("sparse_eightfold", self.entries) if sparse else ("dense_eightfold", self.matrix.size)
        counts = [1, terms, *(self.count * (window == size) for size in (1, 2, 4, 8))]
        return kernel, self.constant(sparse=sparse), {kernel: tuple(times * count for count in counts)}


def _fusable_pool(graph: Graph, node: Node) -> Node | None:
    """A max pool of whole windows side by side, which alone reads the node. It is the same to pool the sums."""
    if len(readers := graph.readers[node.name]) != 1 or not isinstance(readers[0].op, MaxPool):
        return None
    axes = readers[0].axes
    tiles = all(it.stride == it.kernel == it.reach and not it.reads_padding for it in axes)
    fits = tiles and math.prod(it.kernel for it in axes) in (2, 4, 8) and not isinstance(node.op, ConvTranspose)
    return readers[0] if fits else None


def weighted_step(op: Weighted, node: Node, model: IntegerModel) -> Step:
    (weights, bias, multiplier), (grid,) = model.numbers[node.name], model.input_grids(node)
    wide, taps, channels = model.limit(node) > 127, math.prod(it.kernel for it in node.axes), node.input_shape[-1]
    is_vector = (
        node.positions == 1
        and math.prod(node.input_shape[:-1]) == taps
        and not any(it.reads_padding for it in node.axes)
    )
    rows = _Rows(node, weights, by_tap=(depthwise := node.is_depthwise and not wide and not is_vector))
    bias = bias - grid.zero * rows.matrix.sum(axis=1, dtype=np.int64)
    by, (x, y) = Constant("rescales", "Rescale", integer_rows(bias, multiplier)), outputs_of(node)
    matrix = [rows.count, rows.columns, int(wide)]
    if is_vector:
        kernel, stored, work = rows.product(1)
        return Step([Call(kernel, [Constant("shape", "Matrix", matrix), stored, by, x, y], work)], _form(stored))

    by_eight = not depthwise and not wide and node.positions >= _FEWEST_PIXELS and rows.can_pair
    pool = _fusable_pool(model.graph, node) if by_eight else None
    shape, pixels, window = _geometry(node, pool, matrix)
    reader_bytes, y = 16 * taps + round_up(channels, 8), Output((pool or node).name)
    if depthwise:
        pairs, stored = -(-pixels // 2), rows.constant(sparse=True)
        kernel, last, scratch, located, room = "convolve_depthwise", [], 0, 2 * pairs, 2 * pairs * rows.count
        work = {kernel: (1, channels, pairs), "filter_pair": (pairs, pairs * rows.count, pairs * rows.entries)}
    elif by_eight:
        product, stored, work = rows.eightfold(eights := -(-pixels // 8), window)
        kernel, last, scratch, located = "convolve_by_eight", [product], 16 * rows.columns, 8 * eights
        work |= {kernel: (1, channels, eights), "pack_pair": (4 * eights, 4 * eights * taps, 4 * eights * rows.columns)}
        room = located // window * rows.count
    else:
        product, stored, work = rows.product(pixels)
        kernel, last, scratch, located, room = "convolve_by_pixel", [product], rows.columns, pixels, 0
        work |= {kernel: (1, channels, pixels, pixels * taps, pixels * rows.columns)}
    locator, locating = _locating(node, located)
    arguments: list[Argument] = [shape, stored, by, x, y, grid.zero, Scratch(reader_bytes + scratch), locator, *last]
    # Eight pixels are read before they are written, so a 1 x 1 convolution that does not widen never overtakes itself.
    is_pointwise = all((it.kernel, it.stride, it.before, it.after) == (1, 1, 0, 0) for it in node.axes)
    in_place = by_eight and is_pointwise and not pool and rows.count <= channels
    return Step([Call(kernel, arguments, work | {locator: locating})], _form(stored), room, in_place, pool)


def _form(weights: Constant) -> str:
    return "sparse" if weights.type == "Entry" else "dense"


def _geometry(node: Node, pool: Node | None, matrix: list[int]) -> tuple[Constant, int, int]:
    widths = [it.kernel for it in pool.axes] if pool else [1] * len(node.axes)
    axes = [
        [it.size, outputs, it.kernel, it.stride, it.dilation, it.before, width]
        for it, outputs, width in zip(node.axes, (pool or node).output_shape, widths, strict=False)
    ]
    window, taps = math.prod(widths), math.prod(it.kernel for it in node.axes)
    pixels, unused = (pool or node).positions * window, [[1, 1, 1, 1, 1, 0, 1]] * (3 - len(axes))
    return (
        Constant("shape", "Convolution", [matrix, node.input_shape[-1], taps, pixels, window, unused + axes]),
        pixels,
        window,
    )


def _locating(node: Node, times: int) -> tuple[str, tuple[float, ...]]:
    kernels = [1] * (3 - len(node.axes)) + [it.kernel for it in node.axes]
    taps = times * math.prod(kernels)
    # The share of taps that are inside the input along each axis, from the last.
    inside = np.cumprod([*((it.members() != OUTSIDE).mean() for it in node.axes[::-1]), 1, 1])
    if isinstance(node.op, ConvTranspose):
        return "locate_transposed", (times, taps, taps * (inside[0] + inside[1]), taps * inside[2])
    return "locate", (times, times * kernels[0], times * kernels[0] * kernels[1], taps)
