"""Sums, products and the like, where either operand may be a tensor of the model's or a constant."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from workbench._graph.store import Doubles
from workbench._interop.importing.advice import NO_LAYER
from workbench._interop.importing.builder import GraphBuilder
from workbench._interop.importing.views import Unsupported, View

Operand = Any
"""A view, or a number or an array."""

ACTIVATION_PARTS: dict[str, Callable[[Doubles], Doubles]] = {
    "erf": special.erf,
    "exp": np.exp,
}


def _view_first(first: Operand, second: Operand) -> tuple[View, Operand]:
    return (first, second) if isinstance(first, View) else (second, first)


def add(builder: GraphBuilder, first: Operand, second: Operand) -> View:
    x, other = _view_first(first, second)
    return builder.merge(x, other, product=False) if isinstance(other, View) else builder.scale(x, 1, other)


def multiply(builder: GraphBuilder, first: Operand, second: Operand) -> Operand:
    x, other = _view_first(first, second)
    if not isinstance(x, View):
        return x * other
    return builder.merge(x, other, product=True) if isinstance(other, View) else builder.scale(x, other)


def subtract(builder: GraphBuilder, first: Operand, second: Operand) -> View:
    return add(builder, first, multiply(builder, second, -1))


def divide(builder: GraphBuilder, first: Operand, second: Operand) -> Operand:
    if isinstance(second, View):
        return multiply(builder, first, reciprocal(builder, second))
    with np.errstate(divide="ignore"):
        return builder.scale(first, 1 / np.asarray(second, np.float64))


def reciprocal(builder: GraphBuilder, x: View) -> View:
    return builder.placeholder(np.reciprocal, x, f"it divides by the model's own values, and {NO_LAYER}")


def power(builder: GraphBuilder, x: Operand, exponent: Operand) -> View:
    if isinstance(exponent, View) or np.unique(exponent).tolist() not in ([2], [3]):
        raise Unsupported("the only powers supported are squares and cubes")
    square = builder.merge(x, x, product=True)
    return square if np.all(exponent == 2) else builder.merge(square, x, product=True)


def _extremum(builder: GraphBuilder, first: Operand, second: Operand, *, larger: bool) -> View:
    """The maximum, or the minimum, of two operands."""
    x, other = _view_first(first, second)
    if not isinstance(other, View):
        return builder.clip(x, *((other, None) if larger else (None, other)))
    excess = builder.clip(subtract(builder, x, other), 0, None)
    return add(builder, other, excess) if larger else subtract(builder, x, excess)


BINARY: dict[str, Callable[[GraphBuilder, Operand, Operand], Operand]] = {
    "add": add,
    "sub": subtract,
    "mul": multiply,
    "div": divide,
    "pow": power,
    "maximum": lambda builder, first, second: _extremum(builder, first, second, larger=True),
    "minimum": lambda builder, first, second: _extremum(builder, first, second, larger=False),
}
