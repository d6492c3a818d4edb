"""The C for layers with weights: which form each takes, and which kernel."""

import math

import numpy as np
from numpy.typing import NDArray

from workbench._device.calls import Call, Constant, Output, Scratch, Step, Work, integer_rows, outputs_of
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, round_up
from workbench._graph.store import Ints
from workbench._ops.linear import ConvTranspose, Weighted
from workbench._ops.pool import MaxPool
from workbench._quant.integers import LARGEST_PAIRED_ROW, IntegerModel

_LONGEST_GAP = 255
_MOST_ENTRIES = 2**15 - 1
_SPARSE_BELOW = {"product": 0.3, "eightfold": 0.5}
"""The share of entries from which the dense form is as quick, or as small."""
_FEWEST_PIXELS = 3
_LONGEST_SHORT_ROW = 32


class _Rows:
    """A layer's matrix, and the entries that it has in the sparse form."""

    def __init__(self, node: Node, weights: NDArray[np.int8], *, by_tap: bool) -> None:
        """A grouped layer's columns are all the channels of each tap, unless `by_tap`: then they are just the taps."""
        self.matrix = weights.reshape(len(weights), -1)
        self.count, self.columns = self.matrix.shape
        self._must_be_sparse, self.entries = node.groups > 1, int(np.count_nonzero(self.matrix))
        if not self._must_be_sparse and self.entries >= max(_SPARSE_BELOW.values()) * self.matrix.size:
            return  # It will be dense, and listing so many entries is slow.
        flat = np.flatnonzero(self.matrix != 0)
        self._row, column = np.divmod(flat, self.columns)
        self._weight = self.matrix.take(flat)
        if node.groups > 1 and not by_tap:
            tap, channel = np.divmod(column, weights.shape[-1])
            column = tap * node.input_shape[-1] + self._row // (self.count // node.groups) * weights.shape[-1] + channel
            self.columns *= node.groups
        self._gap = column.copy()
        self._gap[1:] -= column[:-1] * (self._row[1:] == self._row[:-1])
        self._fillers = np.maximum(self._gap - 1, 0) // _LONGEST_GAP
        self.lengths = np.bincount(self._row, self._fillers + 1, self.count).astype(np.int64)
        self.entries, self.filled = int(self.lengths.sum()), int(np.count_nonzero(self.lengths))
        if self._must_be_sparse and self.lengths.max() > _MOST_ENTRIES:
            raise ValueError(
                f"layer {node.name!r} has groups, and over the limit of {_MOST_ENTRIES:,} weights a filter"
            )

    @property
    def can_pair(self) -> bool:
        return bool(np.abs(self.matrix).sum(axis=1, dtype=np.int64).max() <= LARGEST_PAIRED_ROW)

    def is_sparse(self, kernel: str) -> bool:
        pays = self.entries + self.count < _SPARSE_BELOW[kernel] * self.matrix.size
        return self._must_be_sparse or (pays and self.lengths.max() <= _MOST_ENTRIES)

    def constant(self, *, sparse: bool) -> Constant:
        if not sparse:
            return Constant("weights", "int8_t", self.matrix.ravel(), np.full(self.count, self.columns))
        table = np.tile(np.array([_LONGEST_GAP, 0], np.int32), (self.entries + self.count, 1))
        places = np.cumsum(self._fillers + 1) + self._row
        table[places, 0] = self._gap - _LONGEST_GAP * self._fillers
        table[places, 1] = self._weight
        return Constant("weights", "Entry", table, self.lengths + 1)

    def product(self, times: int, model: IntegerModel) -> tuple[str, Constant, Work]:
        """The kernel that multiplies it by a vector, that many times."""
        if self.is_sparse("product"):
            return self._kernel("sparse_product", times, _loops(self.lengths, 4))
        if self.columns <= _LONGEST_SHORT_ROW and not any(_has_long_rows(model, it) for it in model.graph.weighted):
            return self._kernel("short_product", times, _loops(np.full(self.count, self.columns), 4))
        return self._kernel("dense_product", times, _loops(np.full(-(-self.count // 2), self.columns), 8))

    def eightfold(self, times: int, window: int) -> tuple[str, Constant, Work]:
        endings = [self.count, self.count * (window == 1)]
        if self.is_sparse("eightfold"):
            return self._kernel("sparse_eightfold", times, [self.entries, self.filled, *endings])
        return self._kernel("dense_eightfold", times, [self.matrix.size, *endings])

    def _kernel(self, name: str, times: int, counts: list[int]) -> tuple[str, Constant, Work]:
        return name, self.constant(sparse=name.startswith("sparse")), {name: tuple(times * it for it in (1, *counts))}


def _has_long_rows(model: IntegerModel, node: Node) -> bool:
    """Whether the layer brings in `dense_product`, which then serves short rows as well."""
    weights = model.numbers[node.name].weights
    if node.positions >= _FEWEST_PIXELS or weights[0].size <= _LONGEST_SHORT_ROW:
        return False
    return not _Rows(node, weights, by_tap=False).is_sparse("product")


def _loops(lengths: Ints, unrolled: int) -> list[int]:
    """The rows; and for an unrolled loop over each and for the loop over its rest, the rounds and the starts."""
    parts = np.divmod(lengths, unrolled)
    return [len(lengths), *(int(count(part)) for part in parts for count in (np.sum, np.count_nonzero))]


def _fusable_pool(graph: Graph, node: Node) -> Node | None:
    """A max pool of whole windows side by side, which alone reads the node. It is the same to pool the sums."""
    if len(readers := graph.readers[node.name]) != 1 or not isinstance(readers[0].op, MaxPool):
        return None
    axes = readers[0].axes
    tiles = all(it.stride == it.kernel == it.reach and not it.reads_padding for it in axes)
    fits = tiles and math.prod(it.kernel for it in axes) in (2, 4, 8) and not isinstance(node.op, ConvTranspose)
    return readers[0] if fits else None


def weighted_step(op: Weighted, node: Node, model: IntegerModel) -> Step:
    weights, bias, multiplier = model.numbers[node.name]
    (grid,) = model.input_grids(node)
    wide = model.limit(node) > 127
    taps = math.prod(it.kernel for it in node.axes)
    channels = node.input_shape[-1]
    is_vector = (
        node.positions == 1
        and math.prod(node.input_shape[:-1]) == taps
        and not any(it.reads_padding for it in node.axes)
    )
    rows = _Rows(node, weights, by_tap=(depthwise := node.is_depthwise and not wide and not is_vector))
    bias = bias - grid.zero * rows.matrix.sum(axis=1, dtype=np.int64)
    by = Constant("rescales", "Rescale", integer_rows(bias, multiplier))
    x, y = outputs_of(node)
    matrix = [rows.count, rows.columns, int(wide)]
    if is_vector:
        kernel, stored, work = rows.product(1, model)
        return Step([Call(kernel, [Constant("shape", "Matrix", matrix), stored, by, x, y], work)], _form(stored))

    can_pair = rows.can_pair and node.name not in model.unpaired
    by_eight = not depthwise and not wide and node.positions >= _FEWEST_PIXELS and can_pair
    pool = _fusable_pool(model.graph, node) if by_eight else None
    shape, pixels, window = _geometry(node, pool, matrix)
    y = Output((pool or node).name)
    if depthwise:
        fours = -(-pixels // 4)
        stored = rows.constant(sparse=True)
        kernel = "convolve_depthwise"
        last = []
        scratch = 0
        located = 4 * fours
        room = 4 * fours * rows.count
        counts = [1, rows.count, rows.entries, rows.filled]
        work = {kernel: (1, fours), "filter_four": tuple(fours * count for count in counts)}
    elif by_eight:
        product, stored, work = rows.eightfold(eights := -(-pixels // 8), window)
        # The spare half column is where `pack_four` stops.
        kernel = "convolve_by_eight"
        last = [product]
        scratch = 16 * rows.columns + 8
        located = 8 * eights
        work |= {kernel: (1, eights), "pack_four": (2 * eights, 2 * eights * taps, 2 * eights * rows.columns)}
        room = located // window * rows.count
    else:
        product, stored, work = rows.product(pixels, model)
        kernel = "convolve_by_pixel"
        last = [product]
        scratch = rows.columns
        located = pixels
        room = 0
        work |= {kernel: (1, pixels, pixels * taps, pixels * rows.columns)}
    is_pointwise = not pool and all((it.kernel, it.stride, it.before, it.after) == (1, 1, 0, 0) for it in node.axes)
    locating = {"locate_pointwise": (located,)} if is_pointwise else _locating(node, pool, located)
    work |= {"start_reading": (1, taps, channels), **locating}
    memory = Scratch(36 * taps + round_up(channels, 4) + scratch)
    call = Call(kernel, [shape, stored, by, x, y, grid.zero, memory, next(iter(locating)), *last], work)
    # Eight pixels are read before they are written, so a 1 x 1 convolution that does not widen never overtakes itself.
    return Step([call], _form(stored), room, by_eight and is_pointwise and rows.count <= channels, pool)


def _form(weights: Constant) -> str:
    return "sparse" if weights.type == "Entry" else "dense"


def _geometry(node: Node, pool: Node | None, matrix: list[int]) -> tuple[Constant, int, int]:
    widths = [it.kernel for it in pool.axes] if pool else [1] * len(node.axes)
    axes = [
        [it.size, outputs, it.kernel, it.stride, it.dilation, it.before, width]
        for it, outputs, width in zip(node.axes, (pool or node).output_shape, widths, strict=False)
    ]
    window = math.prod(widths)
    taps = math.prod(it.kernel for it in node.axes)
    pixels = (pool or node).positions * window
    unused = [[1, 1, 1, 1, 1, 0, 1]] * (3 - len(axes))
    return (
        Constant("shape", "Convolution", [matrix, node.input_shape[-1], taps, pixels, window, unused + axes]),
        pixels,
        window,
    )


def _locating(node: Node, pool: Node | None, times: int) -> Work:
    """The locator comes first."""
    kernels = [1] * (3 - len(node.axes)) + [it.kernel for it in node.axes]
    taps = math.prod(kernels)
    inside = [it.members() != OUTSIDE for it in node.axes[::-1]]
    if isinstance(node.op, ConvTranspose):
        # It gives up on a tap at the first axis, from the last, along which the tap is outside.
        reached = times * taps * np.cumprod([*(it.mean() for it in inside), 1, 1])
        return {"locate_transposed": (times, times * taps, reached[0] + reached[1], reached[2])}
    ends = [it.outputs * it.kernel for it in pool.axes[::-1]] if pool else [len(it) for it in inside]
    fits = [it[:end].all(axis=1) for it, end in zip(inside, ends, strict=True)]
    repeats = (times - math.prod(ends)) * all(it[-1] for it in fits)
    within = math.prod(int(it.sum()) for it in fits) + repeats
    border = (times - within) * np.cumprod([1, *kernels])
    return {"locate": (times, within, within * taps), "locate_at_border": tuple(border.tolist())}
