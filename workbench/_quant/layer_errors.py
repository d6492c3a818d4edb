"""Measures what rounding costs in each layer alone. The rounding of the model's input counts toward its readers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.interpreter import evaluate_node
from workbench._graph.node import Node
from workbench._graph.store import Doubles, Params
from workbench._quant.calibration import Choice
from workbench._quant.folding import UNBOUNDED, passes_values_on
from workbench._quant.integers import IntegerModel
from workbench._quant.ranges import Observer, used_as
from workbench._quant.rounding import float_params, integer_model

_MOST_VALUES = 2**17


class LayerErrors:
    def __init__(self, choice: Choice, model: IntegerModel) -> None:
        self._choice = choice
        self._folded = choice.folded
        self._model = model
        self._rounded_params = float_params(integer_model(choice.folded, model.grids, like=model))
        self._from_input = model.graph.propagate(True, lambda node, inputs: passes_values_on(node) and inputs[0])

    def _unrounded(self, node: Node, params: Params, inputs: list[Doubles]) -> Doubles:
        return evaluate_node(node, params, inputs) / self._folded.table_gains.get(node.name, 1)

    def _exact(self, node: Node, inputs: list[Doubles]) -> Doubles:
        bounds = self._folded.bounds.get(node.name, UNBOUNDED)
        return np.asarray(np.clip(self._unrounded(node, self._folded.params, inputs), *bounds))

    def _rounded(self, node: Node, inputs: list[Doubles]) -> Doubles:
        grids = self._model.grids
        seen = [
            grids[it.name].rounded(x) if self._from_input[it.name] else x
            for it, x in zip(node.inputs, inputs, strict=True)
        ]
        return grids[node.name].rounded(self._unrounded(node, self._rounded_params, seen), self._model.limit(node))

    def in_own_outputs(self, observe: Observer) -> dict[str, float]:
        """Given exact inputs: the RMS of what rounding changes in a layer's output, over that of the output."""
        graph = self._model.graph
        batch = next(iter(observe(*self._folded.original, self._choice.ranges.samples)))
        errors = dict.fromkeys((node.name for node in graph.nodes), 0.0)
        for node in graph.nodes:
            if passes_values_on(node):
                continue
            count = max(1, _MOST_VALUES // math.prod(node.output_shape) // math.prod(it.kernel for it in node.axes))
            inputs = [self._choice.stored(it.name, batch[self._folded.same_as[it.name]][:count]) for it in node.inputs]
            pair = [self._exact(node, inputs), self._rounded(node, inputs)]
            (_, *later), function = used_as(graph, node)
            for move in later:
                pair = [evaluate_node(move, self._folded.params, [it]) for it in pair]
            exact, rounded = map(function, pair)
            errors[node.name] = float(np.linalg.norm(rounded - exact) / (np.linalg.norm(exact) or 1))
        return errors

    def in_model_outputs(self, x: NDArray[Any], error_of: Callable[[Doubles], float]) -> dict[str, float]:
        """`error_of` the model's outputs when only that layer rounds. It is slow, so it is for a few samples."""
        graph = self._model.graph
        start = self._choice.stored(graph.input.name, x / 255 if x.dtype == np.uint8 else x)
        exact = graph.propagate(start, self._exact)
        errors = {}
        for place, culprit in enumerate(graph.nodes):
            if passes_values_on(culprit):
                continue
            values = dict(exact)
            for node in graph.nodes[place:]:
                run = self._rounded if node is culprit else self._exact
                values[node.name] = run(node, [values[it.name] for it in node.inputs])
            errors[culprit.name] = error_of(self._choice.real(graph.output.name, values[graph.output.name]))
        return errors
