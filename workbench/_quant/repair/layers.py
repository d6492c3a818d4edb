"""Rounds a calibrated model's layers anew, in running order.

Each is fitted to give the float layer's outputs from the integers that the layers before it now give. So it makes up
for their errors as well as for its own.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Bools, Buffer, Doubles, Floats, ParamStore
from workbench._quant.folding import Folded
from workbench._quant.formats import IntegerLayer, LayerConstants
from workbench._quant.four_bit import INT4_MAX
from workbench._quant.integers import IntegerModel
from workbench._quant.repair.blas import one_blas_thread
from workbench._quant.repair.grids import allowed_scales, four_bit_constants, within_reach
from workbench._quant.repair.least_squares import Problems, is_nearly_dense, problems_of, rounded
from workbench._quant.repair.windows import WindowDraw
from workbench._quant.rules import FloatLayer, rule_of

_CLIPS = np.linspace(1.1, 0.5, 13)
"""The shares of a row's largest weight that are tried for the end of its range."""
_MOST_COLUMNS = 1024
_MOST_GRAM_VALUES = 2**23
_PRIOR_SAMPLES = 16
"""The float weights count as this many samples, plus a share of the real ones, against fitting those too closely."""
_PRIOR_SHARE = 1e-3
_LEAST_VARIANCE = 1 / 12
"""That of an input's own rounding."""


class Observers(NamedTuple):
    """Run a model on some of the samples, a few at a time."""

    floats: Callable[[list[str], slice], Iterable[Mapping[str, Doubles]]]
    """Gives those nodes' outputs in the float model."""
    integers: Callable[[IntegerModel, str, slice], Iterable[Floats]]
    """Gives that node's integers less its zero point."""


def repaired(
    model: IntegerModel, folded: Folded, bound: IntegerModel, samples: int, observe: Observers
) -> IntegerModel:
    """The int8 model with 4-bit weights where the upper bound has them, and with its later int8 layers refitted."""
    graph = model.graph
    is_affected = graph.propagate(False, lambda node, inputs: node.name in bound.four_bit or any(inputs))
    draws = {node: WindowDraw(node, samples) for node in graph.weighted if is_affected[node.name]}
    with one_blas_thread():
        targets = _float_outputs(model, folded, draws, observe)
        for node, draw in draws.items():
            windows = _integer_windows(model, node, draw, observe)
            layer = model.layer(node)
            fit = _Fit(layer, folded.params[node.name], bound.mask(node), windows, targets.pop(node), draw.samples)
            constants = fit.in_four_bits() if node.name in bound.four_bit else fit.in_int8()
            model = replace(model, constants=model.constants | {node.name: constants})
    return replace(model, four_bit=bound.four_bit, unpaired=bound.unpaired)


def _integer_windows(model: IntegerModel, node: Node, draw: WindowDraw, observe: Observers) -> Floats:
    parts = []
    start = 0
    for batch in observe.integers(_up_to(model, node), node.inputs[0].name, slice(draw.samples)):
        parts.append(draw.taken(batch, start))
        start += len(batch)
    return np.concatenate(parts, axis=1)


def _up_to(model: IntegerModel, last: Node) -> IntegerModel:
    """The part of the model that a node depends on, and that node."""
    needed = {last.name}
    for node in reversed(model.graph.nodes):
        if node.name in needed:
            needed.update(earlier.name for earlier in node.inputs)
    return replace(model, graph=Graph(model.graph.input, [node for node in model.graph.nodes if node.name in needed]))


def _rows(layer: IntegerLayer, store: ParamStore) -> Doubles:
    """A layer's float weights as a matrix, in output steps for each step of its input."""
    weights = store[Buffer.WEIGHTS]
    return weights.reshape(len(weights), -1).astype(np.float64) * (layer.inputs[0].scale / layer.output.scale)


def _by_group(rows: Doubles, groups: int) -> Floats:
    """Rows of weights, ready to multiply windows. Such large products are made in float32, which is twice as quick."""
    return rows.reshape(groups, len(rows) // groups, -1).swapaxes(1, 2).astype(np.float32)


def _float_outputs(
    model: IntegerModel, folded: Folded, draws: Mapping[Node, WindowDraw], observe: Observers
) -> dict[Node, Doubles]:
    """Each float layer's sums on its windows, in output steps, as (groups, windows, rows of a group)."""
    weights = {node: _by_group(_rows(model.layer(node), folded.params[node.name]), node.groups) for node in draws}
    parts: dict[Node, list[Floats]] = {node: [] for node in draws}
    start = 0
    for stop in sorted({draw.samples for draw in draws.values()}):
        sources = {node: node.inputs[0].name for node, draw in draws.items() if draw.samples >= stop}
        for batch in observe.floats(list(sources.values()), slice(start, stop)):
            for node, source in sources.items():
                scale, zero_point = model.quant_params[source]
                steps = draws[node].taken(batch[source], start) / scale
                # What calibration chose to clip must not pull the fit.
                clipped = np.clip(steps, -128 - zero_point, 127 - zero_point).astype(np.float32)
                parts[node].append(clipped @ weights[node])
            start += len(batch[source])
    return {node: np.concatenate(it, axis=1, dtype=np.float64) for node, it in parts.items()}


def _blocks(mask: Bools, start: int, stop: int) -> list[slice]:
    """Those columns in blocks, with few enough in each for its Gram matrices to be quick to factorize."""
    part = mask[:, start:stop]
    is_small = is_nearly_dense(part) or len(part) * int(part.sum(axis=1).max()) ** 2 <= _MOST_GRAM_VALUES
    if stop - start == 1 or (stop - start <= _MOST_COLUMNS and is_small):
        return [slice(start, stop)]
    middle = (start + stop) // 2
    return _blocks(mask, start, middle) + _blocks(mask, middle, stop)


def _plain_losses(weights: Doubles, scales: Doubles) -> Doubles:
    """Each row's squared error when its weights are rounded to the nearest at that scale."""
    steps = weights / scales[:, None]
    return np.asarray(np.square(np.clip(np.rint(steps), -INT4_MAX, INT4_MAX) - steps).sum(axis=1) * scales**2)


class _Fit:
    """One layer's weights, as they are fitted a block of columns at a time. All is in steps of its input and output."""

    def __init__(
        self, layer: IntegerLayer, store: ParamStore, mask: Bools, windows: Floats, targets: Doubles, samples: int
    ) -> None:
        self._layer = layer
        self._mask = mask.reshape(len(mask), -1)
        self._weights = _rows(layer, store) * self._mask
        self._means = windows.mean(axis=1, keepdims=True, dtype=np.float64)
        self._windows = windows - self._means.astype(np.float32)  # The bias takes the means.
        self._samples = samples
        self._blocks = _blocks(self._mask, 0, self._mask.shape[1])
        self._mean_targets = targets.mean(axis=1, keepdims=True)
        self._misses = (targets - self._mean_targets).astype(np.float32)
        self._misses -= self._windows @ _by_group(self._weights, len(windows))
        self._levels = store[Buffer.BIAS].astype(np.float64) / layer.output.scale + layer.output.zero_point

    def _solve(self, block: slice, solver: Callable[[Problems], Doubles]) -> None:
        """Replace a block's weights with the solver's, given the others as they now are."""
        windows = self._windows[..., block]
        groups, count, _ = windows.shape
        gram = (windows.swapaxes(1, 2) @ windows).astype(np.float64)
        variances = np.einsum("gii->gi", gram)
        typical = variances.mean(axis=1, keepdims=True)
        prior = (_PRIOR_SAMPLES / self._samples + _PRIOR_SHARE) * (variances + typical) / 2
        variances += prior + _LEAST_VARIANCE * count
        before = self._weights[:, block]
        gradient = (self._misses.swapaxes(1, 2) @ windows).astype(np.float64)
        problems = problems_of(gram, gradient.reshape(before.shape), before, self._mask[:, block])
        after = problems.scattered(solver(problems), before.shape)
        self._misses -= windows @ _by_group(after - before, groups)
        self._weights[:, block] = after

    def _fitted_levels(self) -> Doubles:
        rows = self._weights.reshape(len(self._means), -1, self._weights.shape[1])
        return np.asarray(self._levels + (self._mean_targets - self._means @ rows.swapaxes(1, 2)).ravel())

    def in_int8(self) -> LayerConstants:
        for block in self._blocks:
            self._solve(block, lambda problems: problems.best)
        node, (template, _, _), inputs, output, limit = self._layer
        weights = self._weights * (output.scale / inputs[0].scale)
        store = ParamStore()
        store[Buffer.WEIGHTS] = weights.astype(np.float32).reshape(template.shape)
        store[Buffer.BIAS] = ((self._fitted_levels() - output.zero_point) * output.scale).astype(np.float32)
        constants, needed = rule_of(node).quantize(FloatLayer(node, store, inputs, output, limit, template=template))
        # A last layer may now need a coarser output than it has, and then stays as it was.
        return constants if needed == output else self._layer.constants

    def in_four_bits(self) -> LayerConstants:
        weights = self._weights
        levels = within_reach(self._layer, weights, self._levels)
        scales = allowed_scales(np.outer(_CLIPS, abs(weights).max(axis=1) / INT4_MAX), weights, levels)
        if len(self._blocks) > 1:  # The blocks must agree on a scale, so plain rounding chooses it.
            losses = [_plain_losses(weights, it) for it in scales]
            scales = np.take_along_axis(scales, np.argmin(losses, axis=0)[None], axis=0)

        def solver(problems: Problems) -> Doubles:
            """Round a block, and leave the chosen scales first."""
            integers, scales[0] = rounded(problems, scales)
            return np.asarray(integers * scales[0][problems.rows][:, None])

        for block in self._blocks:
            self._solve(block, solver)
        levels = within_reach(self._layer, self._weights, self._fitted_levels())
        return four_bit_constants(self._layer, np.rint(self._weights / scales[0][:, None]), scales[0], levels)
