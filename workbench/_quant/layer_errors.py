"""Measures what rounding costs in each layer alone. The rounding of the model's input counts toward its readers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.interpreter import evaluate_node
from workbench._graph.node import Node
from workbench._graph.store import Doubles, Params
from workbench._quant.calibration import Candidate
from workbench._quant.folding import UNBOUNDED
from workbench._quant.integers import IntegerModel
from workbench._quant.ranges import Observer, consumers_of
from workbench._quant.rounding import float_store, integer_model
from workbench._quant.rules import passes_values_on

_MOST_VALUES = 2**17


class LayerErrors:
    def __init__(self, candidate: Candidate, model: IntegerModel) -> None:
        self._candidate = candidate
        self._folded = candidate.folded
        self._model = model
        # The model's int8 layers may make up for the errors of others, so they are rounded again, each by itself.
        plain = integer_model(candidate.folded, model.quant_params, like=model)
        self._rounded_params = {
            node.name: float_store(model if node.name in model.four_bit else plain, node) for node in model.graph.nodes
        }
        self._from_input = model.graph.propagate(True, lambda node, inputs: passes_values_on(node) and inputs[0])

    def _unrounded(self, node: Node, params: Params, inputs: list[Doubles]) -> Doubles:
        return evaluate_node(node, params, inputs) / self._folded.table_gains.get(node.name, 1)

    def _exact(self, node: Node, inputs: list[Doubles]) -> Doubles:
        bounds = self._folded.bounds.get(node.name, UNBOUNDED)
        return np.asarray(np.clip(self._unrounded(node, self._folded.params, inputs), *bounds))

    def _rounded(self, node: Node, inputs: list[Doubles]) -> Doubles:
        layer = self._model.layer(node)
        seen = [
            params.fake_quantized(x) if self._from_input[earlier.name] else x
            for earlier, params, x in zip(node.inputs, layer.inputs, inputs, strict=True)
        ]
        return layer.output.fake_quantized(self._unrounded(node, self._rounded_params, seen), layer.limit)

    def in_own_outputs(self, observe: Observer) -> dict[str, float]:
        """The RMS of what rounding changes in each layer's output, over that of the output, given exact inputs."""
        graph = self._model.graph
        batch = next(
            iter(observe(*self._folded.original, self._candidate.ranges.samples, self._folded.original_names.values()))
        )
        errors = dict.fromkeys((node.name for node in graph.nodes), 0.0)
        for node in graph.nodes:
            if passes_values_on(node):
                continue
            count = max(1, _MOST_VALUES // math.prod(node.output_shape) // math.prod(it.kernel for it in node.axes))
            inputs = [
                self._candidate.stored(it.name, batch[self._folded.original_names[it.name]][:count])
                for it in node.inputs
            ]
            pair = [self._exact(node, inputs), self._rounded(node, inputs)]
            (_, *later), function = consumers_of(graph, node)
            for move in later:
                pair = [evaluate_node(move, self._folded.params, [it]) for it in pair]
            exact, rounded = map(function, pair)
            errors[node.name] = float(np.linalg.norm(rounded - exact) / (np.linalg.norm(exact) or 1))
        return errors

    def in_model_outputs(self, x: NDArray[Any], error_of: Callable[[Doubles], float]) -> dict[str, float]:
        """The error of the model's outputs when each layer alone rounds. It is slow, so it is for a few samples."""
        graph = self._model.graph
        start = self._candidate.stored(graph.input.name, x / 255 if x.dtype == np.uint8 else x)
        exact = graph.propagate(start, self._exact)
        errors = {}
        for position, rounding in enumerate(graph.nodes):
            if passes_values_on(rounding):
                continue
            values = dict(exact)
            for node in graph.nodes[position:]:
                run = self._rounded if node is rounding else self._exact
                values[node.name] = run(node, [values[it.name] for it in node.inputs])
            errors[rounding.name] = error_of(self._candidate.real(graph.output.name, values[graph.output.name]))
        return errors
