"""Sums, products and the like, where either operand may be a tensor of the model's or a constant."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from workbench._graph.store import Doubles
from workbench._interop.importing.advice import NO_LAYER
from workbench._interop.importing.assembly import Assembly
from workbench._interop.importing.views import Unsupported, View

Operand = Any
"""A view, or a number or an array."""

PARTS_OF_ACTIVATIONS: dict[str, Callable[[Doubles], Doubles]] = {
    "erf": special.erf,
    "exp": np.exp,
}


def _view_first(first: Operand, second: Operand) -> tuple[View, Operand]:
    return (first, second) if isinstance(first, View) else (second, first)


def plus(build: Assembly, first: Operand, second: Operand) -> View:
    x, other = _view_first(first, second)
    return build.merge(x, other, product=False) if isinstance(other, View) else build.scale(x, 1, other)


def times(build: Assembly, first: Operand, second: Operand) -> Operand:
    x, other = _view_first(first, second)
    if not isinstance(x, View):
        return x * other
    return build.merge(x, other, product=True) if isinstance(other, View) else build.scale(x, other)


def minus(build: Assembly, first: Operand, second: Operand) -> View:
    return plus(build, first, times(build, second, -1))


def over(build: Assembly, first: Operand, second: Operand) -> Operand:
    if isinstance(second, View):
        return times(build, first, reciprocal(build, second))
    with np.errstate(divide="ignore"):
        return build.scale(first, 1 / np.asarray(second, np.float64))


def reciprocal(build: Assembly, x: View) -> View:
    return build.stand_in(np.reciprocal, x, f"it divides by the model's own values, and {NO_LAYER}")


def power(build: Assembly, x: Operand, exponent: Operand) -> View:
    if isinstance(exponent, View) or np.unique(exponent).tolist() not in ([2], [3]):
        raise Unsupported("the only powers supported are squares and cubes")
    square = build.merge(x, x, product=True)
    return square if np.all(exponent == 2) else build.merge(square, x, product=True)


def _bounded(build: Assembly, first: Operand, second: Operand, *, larger: bool) -> View:
    x, other = _view_first(first, second)
    if not isinstance(other, View):
        return build.clip(x, *((other, None) if larger else (None, other)))
    excess = build.clip(minus(build, x, other), 0, None)
    return plus(build, other, excess) if larger else minus(build, x, excess)


BINARY: dict[str, Callable[[Assembly, Operand, Operand], Operand]] = {
    "add": plus,
    "sub": minus,
    "mul": times,
    "div": over,
    "pow": power,
    "maximum": lambda build, first, second: _bounded(build, first, second, larger=True),
    "minimum": lambda build, first, second: _bounded(build, first, second, larger=False),
}
