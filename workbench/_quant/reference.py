"""Runs an integer model slowly, on each op's rule. This defines the arithmetic, and every back end is held to it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._graph.node import Node
from workbench._graph.store import Ints
from workbench._quant.integers import IntegerModel
from workbench._quant.rules import rule_of


def interpret_integers(model: IntegerModel, batch: NDArray[Any]) -> Ints:
    """The output's integers for a batch of int8 inputs: what `NAME_run` gives for each sample."""

    def evaluate(node: Node, inputs: list[Ints]) -> Ints:
        layer = model.layer(node)
        centred = [x - params.zero_point for x, params in zip(inputs, layer.inputs, strict=True)]
        return rule_of(node).reference(layer, centred)

    start: Ints = batch.astype(np.int64)
    return model.graph.propagate(start, evaluate)[model.graph.output.name]
