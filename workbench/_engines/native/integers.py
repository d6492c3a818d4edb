"""Runs an integer model on the float kernels, which add whole numbers exactly for as long as sums stay under 2**24."""

from collections.abc import Collection, Iterator
from functools import singledispatchmethod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._engines.native.geometry import geometry_of
from workbench._engines.native.inference import Predictor, batch_for, outputs_in, size_class
from workbench._engines.native.lowering.linear import emit_matmul
from workbench._engines.native.lowering.moves import broadcast_to
from workbench._engines.native.lowering.pool import emit_pool
from workbench._engines.native.packed import Matrix
from workbench._engines.native.parameters import Parameters, matrix_for
from workbench._engines.native.plan import BatchPlan, check_size
from workbench._engines.native.tiles import BatchLoader, Tiles
from workbench._engines.protocol import State
from workbench._forking import cached_property
from workbench._graph.node import Node, Op
from workbench._graph.store import Floats
from workbench._kernels.layers import integers
from workbench._kernels.pooling import pool
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.jit import Kernel
from workbench._kernels.runtime.program import KernelCall
from workbench._ops.activations import Activation, PReLU
from workbench._ops.linear import Weighted
from workbench._ops.merge import Add, BroadcastAdd, Join, Multiply
from workbench._ops.norm import Scale
from workbench._ops.pool import Averaging, Interpolate, tables_of
from workbench._ops.softmax import Softmax
from workbench._pooling.calls import WindowTable
from workbench._quant.formats import IntegerLayer
from workbench._quant.integers import IntegerModel
from workbench._quant.rules import fixed_point_positions, passes_values_on, window_volumes
from workbench._quant.softmax import integer_softmax

_EXACT = 2**24


def _exact_parts(weights: NDArray[np.int8], zero: int) -> Iterator[NDArray[np.int8]]:
    """Split the weights into matrices that add up to them, so that no partial sum can leave the exact range."""
    rows = weights.reshape(len(weights), -1)
    plus, minus = (np.maximum(sign * rows.astype(np.int32), 0) for sign in (1, -1))
    above = 127 - zero
    below = 128 + zero
    largest = np.maximum(
        *(np.cumsum(plus * a + minus * b, axis=1, dtype=np.int64) for a, b in ((above, below), (below, above)))
    )
    if largest.max() < _EXACT:
        yield weights
        return
    bounds = np.cumsum(plus + minus, axis=1, dtype=np.int64) * max(above, below)
    part = (bounds // (_EXACT - 2**15)).reshape(weights.shape)
    for number in range(int(part.max()) + 1):
        yield np.where(part == number, weights, np.int8(0))


def _matrices(model: IntegerModel, node: Node) -> list[Matrix]:
    matrices = []
    layer = model.layer(node)
    for part in _exact_parts(layer.constants.weights, layer.inputs[0].zero_point):
        matrices.append(matrix_for(geometry_of(node), part != 0))
        matrices[-1].load(part.astype(np.float32))
    return matrices


class _IntegerPlan(BatchPlan):
    def __init__(
        self, model: IntegerModel, matrices: dict[str, list[Matrix]], loader: BatchLoader, *, inspect: bool = False
    ) -> None:
        self._model = model
        self._matrices = matrices
        super().__init__(Parameters(model.graph, State({})), loader, training=False, inspect=inspect)

    def _mapped(self, kernel: Kernel[Any], node: Node, x: Tiles, operands: ArrayLike) -> Tiles:
        y = self.buffer(node.output_shape)
        self.emit_elementwise(kernel, integers.ElementMap(y.size, x.buffer, y, np.array(operands, np.float32)))
        return Tiles(y)

    def _input(self) -> Tiles:
        scale, zero = self._model.input_params
        if self._model.input_scales is not None:
            scale = 1  # The samples come in steps already.
        return self._mapped(integers.quantize, self.graph.input, self.loader.tiles, [scale, -128 - zero, 127 - zero])

    def _forward(self, node: Node, inputs: list[Tiles]) -> Tiles:
        if passes_values_on(node):
            return super()._forward(node, inputs)
        return self._lower(node.op, self._model.layer(node), inputs)

    @singledispatchmethod
    def _lower(self, op: Op, layer: IntegerLayer, inputs: list[Tiles]) -> Tiles:
        """Emit the calls that give what the op's integer rule defines."""
        raise NotImplementedError(f"layer {layer.node.name!r}: the native back end has no rule for {type(op).__name__}")

    @_lower.register
    def _softmax(self, op: Softmax, layer: IntegerLayer, inputs: list[Tiles]) -> Tiles:
        return inputs[0]  # It is the last node, and `predict` applies it.

    @_lower.register
    def _lookup(self, op: Activation, layer: IntegerLayer, inputs: list[Tiles]) -> Tiles:
        indices = np.clip(np.arange(-255, 256) + layer.inputs[0].zero_point, -128, 127) + 128
        table = layer.constants.weights[indices] - layer.output.zero_point
        return self._mapped(integers.look_up, layer.node, inputs[0], table)

    @_lower.register
    def _linear(self, op: Weighted, layer: IntegerLayer, inputs: list[Tiles]) -> Tiles:
        node = layer.node
        parts = [emit_matmul(self, node, matrix, inputs[0], None) for matrix in self._matrices[node.name]]
        return self._summed(node, [(part, 1) for part in parts])

    @_lower.register
    def _by_channel(self, op: Scale | PReLU, layer: IntegerLayer, inputs: list[Tiles]) -> Tiles:
        return self._summed(layer.node, [(inputs[0], layer.constants.weights)])

    @_lower.register
    def _add(self, op: Add | BroadcastAdd, layer: IntegerLayer, inputs: list[Tiles]) -> Tiles:
        node = layer.node
        whole = [
            broadcast_to(self, x, earlier.output_shape, node.output_shape)
            for x, earlier in zip(inputs, node.inputs, strict=True)
        ]
        return self._summed(node, list(zip(whole, layer.constants.weights, strict=True)))

    @_lower.register
    def _multiply(self, op: Multiply, layer: IntegerLayer, inputs: list[Tiles]) -> Tiles:
        product = super()._forward(layer.node, inputs)
        return self._summed(layer.node, [(product, layer.constants.weights)])

    @_lower.register
    def _concat(self, op: Join, layer: IntegerLayer, inputs: list[Tiles]) -> Tiles:
        node = layer.node
        y = self.buffer(node.output_shape)
        calls = []
        start = 0
        for x, earlier, weight in zip(inputs, node.inputs, layer.constants.weights, strict=True):
            channels = earlier.output_shape[-1]
            calls.append(self._rescaling(node, x, y, weight, channels=channels, first_channel=start))
            start += channels
        self.emit(*calls)
        return Tiles(y)

    @_lower.register
    def _interpolate(self, op: Interpolate, layer: IntegerLayer, inputs: list[Tiles]) -> Tiles:
        return self._window_sums(layer.node, inputs[0], _fixed_windows(layer.node), layer.constants.weights)

    @_lower.register
    def _average(self, op: Averaging, layer: IntegerLayer, inputs: list[Tiles]) -> Tiles:
        node = layer.node
        windows = tables_of(op, node.input_shape).windows
        windows = windows._replace(weights=np.ones_like(windows.weights))
        volumes = window_volumes(node)
        return self._window_sums(node, inputs[0], windows, (layer.constants.weights + volumes // 2) // volumes)

    def _window_sums(self, node: Node, x: Tiles, windows: WindowTable, site_gains: NDArray[Any]) -> Tiles:
        sums = Tiles(emit_pool(self, pool.SUMS, windows, x, (node.input_shape, node.output_shape))[1])
        y = self.buffer(node.output_shape)
        self.emit(self._rescaling(node, sums, y, 1, site_gains=site_gains.astype(np.int32), positions=len(site_gains)))
        return Tiles(y)

    def _summed(self, node: Node, terms: list[tuple[Tiles, Any]]) -> Tiles:
        """Add up the terms, each times its gains, and requantize the sum."""
        carry = None
        for count, (x, gains) in enumerate(terms, 1):
            y = self.buffer(node.output_shape)
            unfinished = {"bias": None} if count < len(terms) else {}
            self.emit(self._rescaling(node, x, y, gains, carry=carry, **unfinished))
            carry = y
        return Tiles(y)

    def _rescaling(self, node: Node, x: Tiles, y: Scratch, gains: ArrayLike, **changes: Any) -> KernelCall:
        layer = self._model.layer(node)
        _, bias, multiplier = layer.constants
        width = node.output_shape[-1]
        sites = self.tiles * node.positions
        channels = changes.get("channels", width)
        gains, bias, multiplier = (
            np.array(np.broadcast_to(it, (*shape, channels)), np.int32, order="C")
            for it, shape in ((gains, [2]), (bias, []), (multiplier, []))
        )
        ends = layer.output.zero_point, layer.limit
        arguments = integers.Requantization(
            sites, channels, x.buffer, y, width, 0, gains, np.ones(1, np.int32), 1, None, bias, multiplier, *ends
        )
        return KernelCall.split(integers.requantize, arguments._replace(**changes), cycles=x.buffer.size, most=sites)


def _fixed_windows(node: Node) -> WindowTable:
    bits, positions = fixed_point_positions(node)
    members = np.zeros((1, 1), np.int64)
    weights = np.ones((1, 1), np.int64)
    for size, along in zip(node.input_shape, positions, strict=False):
        index, fraction = np.divmod(along[:, None], 2**bits)
        pairs = np.minimum(index + np.arange(2), size - 1)
        members = np.kron(members * size, np.ones_like(pairs)) + np.kron(np.ones_like(members), pairs)
        weights = np.kron(weights, np.hstack([2**bits - fraction, fraction]))
    starts = np.arange(0, members.size + 1, members.shape[1], dtype=np.int64)
    return WindowTable(starts, members.astype(np.int32).ravel(), weights.astype(np.float32).ravel())


class IntegerInference:
    """Runs an integer model on batches, with a plan for each class of batch size."""

    def __init__(self, model: IntegerModel) -> None:
        self._model = model
        self._predictors: dict[tuple[int, int], Predictor] = {}

    @cached_property
    def _matrices(self) -> dict[str, list[Matrix]]:
        return {node.name: _matrices(self._model, node) for node in self._model.graph.weighted}

    def _in_steps(self, x: NDArray[Any]) -> NDArray[Any]:
        if (scales := self._model.input_scales) is None:
            return x
        return scales.steps(x / np.float32(255) if x.dtype == np.uint8 else x.astype(np.float32, copy=False))

    def predict(self, x: NDArray[Any]) -> Floats:
        """The output's integers, for real inputs."""
        return self._outputs(self._in_steps(x))

    def predict_quantized(self, x: NDArray[np.int8]) -> Floats:
        """The output's integers, for the inputs of NAME_run."""
        scale, zero_point = self._model.input_params
        steps = x - np.float32(zero_point)
        return self._outputs(steps * np.float32(scale) if self._model.input_scales is None else steps)

    def _outputs(self, x: NDArray[Any]) -> Floats:
        if (key := size_class(len(x))) not in self._predictors:
            graph = self._model.graph
            batch = batch_for(graph, len(x))
            check_size(graph, batch, training=False)
            self._predictors[key] = Predictor(
                _IntegerPlan(self._model, self._matrices, BatchLoader(graph.input_shape, batch))
            )
        integers = self._predictors[key](x)
        last = self._model.graph.output
        if isinstance(last.op, Softmax):
            return integer_softmax(last.op, self._model.constants[last.name], integers).astype(np.float32)
        return integers

    def observe(self, x: NDArray[Any], names: Collection[str] | None = None) -> Iterator[dict[str, Floats]]:
        """Those nodes' integers, or all, less their zero points, a few samples at a time."""
        loader = BatchLoader(self._model.graph.input_shape, batch_for(self._model.graph, len(x)))
        return outputs_in(_IntegerPlan(self._model, self._matrices, loader, inspect=True), self._in_steps(x), names)
