"""Recognises an activation that is spelt out in arithmetic, as exporters and older models do, by its values."""

from collections.abc import Callable, Sequence

import numpy as np

from workbench import nn
from workbench._graph.node import Node
from workbench._graph.store import Doubles
from workbench._ops.activations import Activation, function_of

_GRID = np.concatenate([[-1.0], np.linspace(-8, 8, 129), [-1e4, -50, 50, 1e4]])
_MAX_OPS = 16
_KNOWN = (nn.SiLU(), nn.Hardswish(), nn.Hardsigmoid(), nn.GELU(), nn.GELU(approximate="tanh"), nn.Sigmoid())


class ActivationMatcher:
    """Keeps each elementwise node's values on a grid, as a function of each node that led to it."""

    def __init__(self) -> None:
        self._curves: dict[Node, dict[Node, Doubles]] = {}

    def record(self, node: Node, function: Callable[..., Doubles], inputs: Sequence[Node]) -> None:
        """Record that a node is an elementwise function of those inputs."""
        input_curves = [self._curves.get(source, {}) | {source: _GRID} for source in inputs]
        bases = [base for base in input_curves[0] if all(base in curves for curves in input_curves)][-_MAX_OPS:]
        with np.errstate(all="ignore"):
            self._curves[node] = {base: function(*(curves[base] for curves in input_curves)) for base in bases}

    def match(self, node: Node) -> tuple[Node, Activation] | None:
        """An earlier node and the one activation of it that this node equals, or None."""
        for base, values in self._curves.get(node, {}).items():
            slope = round(-float(values[0]), 7)
            for op in (*_KNOWN, *([nn.LeakyReLU(slope)] if 0 < slope < 1 else [])):
                if np.allclose(values, function_of(op)(_GRID), rtol=2e-6, atol=1e-5):
                    return base, op
        return None
