"""Chooses each node's grid from what it gives on samples, and measures what rounding then costs there."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._deploy.folding import UNBOUNDED, Bounds, Folded, last_writer, passes_values_on, with_bias
from workbench._deploy.integers import Grid, IntegerModel, check_sums
from workbench._deploy.rounding import float_params, integer_model
from workbench._graph.graph import Graph
from workbench._graph.interpreter import evaluate_node
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Doubles, Floats, Ints, Params
from workbench._ops.activations import Activation, function_of

_MOST_SAMPLES = 2048
_MOST_CENTRING_SAMPLES = 512
_MOST_VALUES = 2**16
_MOST_JUDGED_VALUES = 2**17
_CANDIDATES = 16
_HEADROOM = 4
"""The int16 output has steps to spare for values that calibration did not see."""
_NARROWEST, _WIDEST = 1e-12, 1e12

Observer = Callable[[Graph, Params, NDArray[Any]], Iterable[dict[str, Floats]]]
"""Runs samples in inference mode, a few at a time, and gives every node's output by name."""
IntegerObserver = Callable[[IntegerModel, NDArray[Any]], Iterable[dict[str, Floats]]]
"""The same in integers, each less its zero point."""


def drawn_rows(count: int) -> Ints:
    """Those to calibrate on, in the order in which a file has them."""
    return np.sort(np.random.default_rng(1).choice(count, min(count, _MOST_SAMPLES), replace=False))


class Calibration:
    """It keeps a random draw from each node's outputs, and in `batch` all the outputs for the first few samples."""

    def __init__(self, folded: Folded, x: NDArray[Any], observe: Observer) -> None:
        self._folded, rng = folded, np.random.default_rng(0)
        x = rng.permutation(x[drawn_rows(len(x))])  # They may be sorted by class.
        self._is_bytes = x.dtype == np.uint8
        x = x if self._is_bytes else _without_outliers(x, rng)
        self._observe, self._samples = observe, x[:_MOST_CENTRING_SAMPLES]
        draws: dict[str, list[Floats]] = {name: [] for name in folded.same_as.values()}
        self._largest = dict.fromkeys(draws, 0.0)
        self.batch: dict[str, Floats] = {}
        for outputs in observe(*folded.original, x):
            self.batch = self.batch or outputs
            for name, drawn in draws.items():
                values = outputs[name].ravel()
                largest = _checked_size(values, f"layer {name!r} gives")
                drawn.append(_drawn(values, math.ceil(_MOST_VALUES * len(outputs[name]) / len(x)), rng))
                self._largest[name] = max(self._largest[name], largest)
        self._values = {name: np.concatenate(drawn).astype(np.float64) for name, drawn in draws.items()}

    def _used_as(self, node: Node) -> tuple[list[Node], Callable[[Doubles], Doubles]]:
        """It and the nodes that only pass its values on, and the activation, if any, that alone then reads them."""
        readers, chain = self._folded.graph.readers, [node]
        while len(following := readers[chain[-1].name]) == 1 and passes_values_on(following[0]):
            chain += following
        ops = [reader.op for reader in following]
        return chain, function_of(ops[0]) if len(ops) == 1 and isinstance(ops[0], Activation) else np.asarray

    def _grids(self) -> dict[str, Grid]:
        graph, grids = self._folded.graph, {}
        for node in (graph.input, *graph.nodes):
            if node is last_writer(graph):
                largest = self._largest[self._folded.same_as[node.name]] or 1
                grids[node.name] = Grid(float(np.float32(max(_NARROWEST, _HEADROOM * largest / 2**15))), 0)
            elif node is graph.input and self._is_bytes:
                grids[node.name] = grid_between(0, 1)
            elif not passes_values_on(node):
                (*_, used), function = self._used_as(node)
                bounds = self._folded.bounds.get(node.name, UNBOUNDED)
                grids[node.name] = least_error_grid(self._values[self._folded.same_as[used.name]], function, bounds)
        return grids

    def model(self, observe: IntegerObserver) -> IntegerModel:
        """Rounding errors do not average out over a plain background, so the last bias takes back their mean."""
        folded = self._folded
        check_sums(model := integer_model(folded, grids := self._grids()))
        if not folded.graph.weighted:
            return model
        node = folded.graph.weighted[-1]
        source, store = node.inputs[0].name, folded.params[node.name]
        exact = self._mean(self._observe(*folded.original, self._samples), folded.same_as[source])
        rounded = self._mean(observe(model, self._samples), source) * model.grids[source].scale
        error = evaluate_node(node, float_params(model), [rounded]) - evaluate_node(node, folded.params, [exact])
        store = with_bias(store, store[Buffer.BIAS] - error.reshape(-1, error.shape[-1]).mean(axis=0))
        check_sums(model := integer_model(replace(folded, params=folded.params | {node.name: store}), grids))
        return model

    def _mean(self, batches: Iterable[dict[str, Floats]], name: str) -> Doubles:
        return np.asarray(sum(it[name].sum(0, np.float64, keepdims=True) for it in batches) / len(self._samples))

    def errors(self, model: IntegerModel) -> dict[str, float]:
        """For each layer alone, given exact inputs: the RMS of what rounding changes, over that of its output.

        The rounding of the model's input counts toward the layers that read it.
        """
        folded, graph, errors = self._folded, model.graph, {}
        rounded_params = float_params(integer_model(folded, model.grids))  # With no bias making up for other layers.
        from_input = graph.propagate(True, lambda node, inputs: passes_values_on(node) and inputs[0])
        for node in graph.nodes:
            if passes_values_on(node):
                errors[node.name] = 0.0
                continue
            count = max(
                1, _MOST_JUDGED_VALUES // math.prod(node.output_shape) // math.prod(axis.kernel for axis in node.axes)
            )
            inputs = [self.batch[folded.same_as[it.name]][:count].astype(np.float64) for it in node.inputs]
            seen = [
                model.grids[it.name].rounded(x) if from_input[it.name] else x
                for it, x in zip(node.inputs, inputs, strict=True)
            ]
            exact = np.clip(evaluate_node(node, folded.params, inputs), *folded.bounds.get(node.name, UNBOUNDED))
            rounded = model.grids[node.name].rounded(evaluate_node(node, rounded_params, seen), model.limit(node))
            (_, *later), function = self._used_as(node)
            for move in later:
                exact, rounded = (evaluate_node(move, folded.params, [it]) for it in (exact, rounded))
            exact, rounded = function(exact), function(rounded)
            errors[node.name] = float(np.linalg.norm(rounded - exact) / (np.linalg.norm(exact) or 1))
        return errors


def _drawn(values: Floats, count: int, rng: np.random.Generator) -> Floats:
    return values if len(values) <= count else values[rng.integers(len(values), size=count)]


def _checked_size(values: Floats, culprit: str) -> float:
    if not (largest := float(np.abs(values).max())) < _WIDEST:
        raise ValueError(f"{culprit} a value of size {largest:.3g}; to be quantized, all must be under {_WIDEST:g}")
    return largest


def _without_outliers(x: Floats, rng: np.random.Generator) -> Floats:
    """The device holds its input to a range, so no later layer needs room for what lies beyond that."""
    _checked_size(x, "data has")
    levels = least_error_grid(_drawn(x.ravel(), _MOST_VALUES, rng).astype(np.float64), np.asarray).levels
    return np.clip(x, *levels[[0, -1]].astype(np.float32))


def grid_between(low: float, high: float) -> Grid:
    """0 is always one of its values."""
    scale = float(np.float32(max(high - low, _NARROWEST) / 255))
    return Grid(scale, int(np.clip(round(-low / scale), 0, 255)) - 128)


def least_error_grid(values: Doubles, function: Callable[[Doubles], Doubles], bounds: Bounds = UNBOUNDED) -> Grid:
    """Of the ranges within the values' own, the one with the least squared error after `function`.

    No value's error counts for more than a large value does, or one wild outlier would be worth the whole range.
    """
    values = np.clip(values[values != 0], *bounds)
    if not values.any():
        return grid_between(max(bounds[0], -1), min(bounds[1], 1))
    wanted = function(values)
    cap = np.quantile(abs(wanted), 0.99, method="lower") or np.inf

    def error(ends: list[float]) -> float:
        grid = grid_between(*ends)
        got = function(grid.levels)[grid.quantized(values).astype(np.intp) + 128]
        return float(np.square(np.minimum(abs(got - wanted), cap)).sum())

    widest, typical = [min(values.min(), 0.0), max(values.max(), 0.0)], float(np.median(abs(values)))
    near = float(np.quantile(abs(values), 0.999, method="lower"))
    ends = [max(widest[0], -near), min(widest[1], near)]  # An outlier at one end would mislead the other's search.
    for side in (1, 0, 1):
        if (far := abs(widest[side])) > typical:
            sizes = [
                *np.geomspace(far, typical / 2, _CANDIDATES),
                *np.geomspace(min(far, 2 * near), near / 2, _CANDIDATES // 2),
            ]
            options = [[*ends[:side], math.copysign(min(size, far), widest[side]), *ends[side + 1 :]] for size in sizes]
            ends = min(options, key=error)
    return grid_between(*ends)
