"""Runs an integer model on the float kernels, which add whole numbers exactly for as long as sums stay under 2**24."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._engines.native.inference import Predictor, batch_for, outputs_in, size_class
from workbench._engines.native.lowering.linear import multiplied
from workbench._engines.native.lowering.moves import broadcast_to
from workbench._engines.native.lowering.pool import pooled_tiles
from workbench._engines.native.packed import Matrix
from workbench._engines.native.parameters import Parameters, matrix_for
from workbench._engines.native.plan import Plan, check_size
from workbench._engines.native.tiles import Feed, Tiles
from workbench._engines.native.wiring import wiring_of
from workbench._engines.protocol import State
from workbench._forking import cached_property
from workbench._graph.node import Node
from workbench._graph.store import Floats
from workbench._kernels.layers import integers
from workbench._kernels.pooling import pool
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.jit import Kernel
from workbench._kernels.runtime.program import Call
from workbench._ops.activations import Activation
from workbench._ops.linear import Weighted
from workbench._ops.merge import Add, BroadcastAdd, Join, Multiply
from workbench._ops.pool import Averaging, Interpolate, tables_of
from workbench._ops.softmax import Softmax
from workbench._pooling.calls import Links
from workbench._quant.folding import passes_values_on
from workbench._quant.integers import IntegerModel, fixed_places, window_volumes
from workbench._quant.softmax import integer_softmax

_EXACT = 2**24


def _exact_parts(weights: NDArray[np.int8], zero: int) -> Iterator[NDArray[np.int8]]:
    """Matrices that add up to these weights, in none of which a part of a row's sum can leave the exact range."""
    rows = weights.reshape(len(weights), -1)
    plus, minus = (np.maximum(sign * rows.astype(np.int32), 0) for sign in (1, -1))
    above = 127 - zero
    below = 128 + zero
    reach = np.maximum(
        *(np.cumsum(plus * a + minus * b, axis=1, dtype=np.int64) for a, b in ((above, below), (below, above)))
    )
    if reach.max() < _EXACT:
        yield weights
        return
    part = (np.cumsum(plus + minus, axis=1, dtype=np.int64) * max(above, below) // (_EXACT - 2**15)).reshape(
        weights.shape
    )
    for number in range(int(part.max()) + 1):
        yield np.where(part == number, weights, np.int8(0))


def _matrices(model: IntegerModel, node: Node) -> list[Matrix]:
    matrices = []
    for part in _exact_parts(model.numbers[node.name].weights, model.input_grids(node)[0].zero):
        matrices.append(matrix_for(wiring_of(node), part != 0))
        matrices[-1].load(part.astype(np.float32))
    return matrices


class _IntegerPlan(Plan):
    def __init__(
        self, model: IntegerModel, matrices: dict[str, list[Matrix]], feed: Feed, *, inspect: bool = False
    ) -> None:
        self._model = model
        self._matrices = matrices
        super().__init__(Parameters(model.graph, State({})), feed, training=False, inspect=inspect)

    def _mapped(self, kernel: Kernel[Any], node: Node, x: Tiles, numbers: ArrayLike) -> Tiles:
        y = self.buffer(node.output_shape)
        self.emit_by_value(kernel, integers.Mapping(y.size, x.buffer, y, np.array(numbers, np.float32)))
        return Tiles(y)

    def _input(self) -> Tiles:
        scale, zero = self._model.grids[self.graph.input.name]
        if self._model.input_scales is not None:
            scale = 1  # The samples come in steps already.
        return self._mapped(integers.quantize, self.graph.input, self.feed.tiles, [scale, -128 - zero, 127 - zero])

    def _forward(self, node: Node, inputs: list[Tiles]) -> Tiles:
        if passes_values_on(node):
            return super()._forward(node, inputs)
        op = node.op
        x = inputs[0]
        weights = self._model.numbers[node.name].weights
        if isinstance(op, Softmax):
            return x  # It is the last node, and `predict` applies it.
        if isinstance(op, Activation):
            places = np.clip(np.arange(-255, 256) + self._model.input_grids(node)[0].zero, -128, 127) + 128
            return self._mapped(integers.look_up, node, x, weights[places] - self._model.grids[node.name].zero)
        if isinstance(op, Weighted):
            return self._summed(node, [(multiplied(self, node, it, x, None)[0], 1) for it in self._matrices[node.name]])
        if isinstance(op, Add | BroadcastAdd):
            whole = [
                broadcast_to(self, it, earlier.output_shape, node.output_shape)
                for it, earlier in zip(inputs, node.inputs, strict=True)
            ]
            return self._summed(node, list(zip(whole, weights, strict=True)))
        if isinstance(op, Join):
            return self._joined(node, inputs, weights)
        if isinstance(op, Averaging):
            return self._averaged(op, node, x, int(weights[0]))
        return self._summed(node, [(super()._forward(node, inputs) if isinstance(op, Multiply) else x, weights)])

    def _joined(self, node: Node, inputs: list[Tiles], weights: NDArray[Any]) -> Tiles:
        y = self.buffer(node.output_shape)
        widths = [earlier.output_shape[-1] for earlier in node.inputs]
        parts = zip(inputs, weights, widths, np.cumsum([0, *widths]).tolist(), strict=False)
        self.emit(
            *(
                self._rescaling(node, x, y, weight, channels=width, first_channel=start)
                for x, weight, width, start in parts
            )
        )
        return Tiles(y)

    def _averaged(self, op: Averaging, node: Node, x: Tiles, weight: int) -> Tiles:
        windows = tables_of(op, node.input_shape).windows
        shapes = (node.input_shape, node.output_shape)
        if isinstance(op, Interpolate):
            windows = _fixed_windows(node)
            site_gains = np.full(1, weight)
        else:
            windows = windows._replace(weights=np.ones_like(windows.weights))
            volumes = window_volumes(node)
            site_gains = (weight + volumes // 2) // volumes
        sums = Tiles(pooled_tiles(self, pool.SUMS, windows, x, shapes)[1])
        y = self.buffer(node.output_shape)
        self.emit(self._rescaling(node, sums, y, 1, site_gains=site_gains.astype(np.int32), positions=len(site_gains)))
        return Tiles(y)

    def _summed(self, node: Node, terms: list[tuple[Tiles, Any]]) -> Tiles:
        carry = None
        for count, (x, gains) in enumerate(terms, 1):
            y = self.buffer(node.output_shape)
            unfinished = {"bias": None} if count < len(terms) else {}
            self.emit(self._rescaling(node, x, y, gains, carry=carry, **unfinished))
            carry = y
        return Tiles(y)

    def _rescaling(self, node: Node, x: Tiles, y: Scratch, gains: ArrayLike, **changes: Any) -> Call:
        _, bias, multiplier = self._model.numbers[node.name]
        width = node.output_shape[-1]
        sites = self.tiles * node.positions
        channels = changes.get("channels", width)
        gains, bias, multiplier = (
            np.array(np.broadcast_to(it, (*shape, channels)), np.int32, order="C")
            for it, shape in ((gains, [2]), (bias, []), (multiplier, []))
        )
        ends = self._model.grids[node.name].zero, self._model.limit(node)
        arguments = integers.Rescaling(
            sites, channels, x.buffer, y, width, 0, gains, np.ones(1, np.int32), 1, None, bias, multiplier, *ends
        )
        return Call.split(integers.rescale, arguments._replace(**changes), cycles=x.buffer.size, most=sites)


def _fixed_windows(node: Node) -> Links:
    bits, places = fixed_places(node)
    members = np.zeros((1, 1), np.int64)
    weights = np.ones((1, 1), np.int64)
    for size, along in zip(node.input_shape, places, strict=False):
        near, past = np.divmod(along[:, None], 2**bits)
        pairs = np.minimum(near + np.arange(2), size - 1)
        members = np.kron(members * size, np.ones_like(pairs)) + np.kron(np.ones_like(members), pairs)
        weights = np.kron(weights, np.hstack([2**bits - past, past]))
    starts = np.arange(0, members.size + 1, members.shape[1], dtype=np.int64)
    return Links(starts, members.astype(np.int32).ravel(), weights.astype(np.float32).ravel())


class IntegerInference:
    def __init__(self, model: IntegerModel) -> None:
        self._model = model
        self._predictors: dict[tuple[int, int], Predictor] = {}

    @cached_property
    def _matrices(self) -> dict[str, list[Matrix]]:
        return {node.name: _matrices(self._model, node) for node in self._model.graph.weighted}

    def _fed(self, x: NDArray[Any]) -> NDArray[Any]:
        if (scales := self._model.input_scales) is None:
            return x
        return scales.steps(x / np.float32(255) if x.dtype == np.uint8 else x.astype(np.float32, copy=False))

    def predict(self, x: NDArray[Any]) -> Floats:
        """The output's integers, for real inputs."""
        if (key := size_class(len(x))) not in self._predictors:
            graph = self._model.graph
            check_size(graph, batch := batch_for(graph, len(x)), training=False)
            self._predictors[key] = Predictor(_IntegerPlan(self._model, self._matrices, Feed(graph.input_shape, batch)))
        integers = self._predictors[key](self._fed(x))
        last = self._model.graph.output
        if isinstance(last.op, Softmax):
            return integer_softmax(last.op, self._model.numbers[last.name], integers)
        return integers

    def observe(self, x: NDArray[Any]) -> Iterator[dict[str, Floats]]:
        """Every node's integers less its zero point, a few samples at a time."""
        feed = Feed(self._model.graph.input_shape, batch_for(self._model.graph, len(x)))
        return outputs_in(_IntegerPlan(self._model, self._matrices, feed, inspect=True), self._fed(x))
