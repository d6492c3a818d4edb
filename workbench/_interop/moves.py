"""Spells out a move as the slices, pads, gathers, transposes and reshapes that other tools have, channels first."""

import math
from typing import Literal, NamedTuple

import numpy as np

from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, Shape
from workbench._graph.store import Ints
from workbench._interop.channels_first import channels_first
from workbench._ops.reshape import divisors, sources_of, split


class MoveStep(NamedTuple):
    """`values` are a slice's start, stop and step; a pad's before and after; indices; an order; or a shape.

    Axes and orders count the batch; a shape leaves it out.
    """

    kind: Literal["slice", "pad", "gather", "transpose", "reshape"]
    values: list[int]
    axis: int = 0


class _Loop(NamedTuple):
    """An axis of the output that picks along one axis of the input."""

    axis: int
    picks: Ints


def move_steps(node: Node) -> list[MoveStep]:
    shape = channels_first(node.input_shape)
    sources = np.moveaxis(sources_of(node), -1, 0)
    position, channel = np.divmod(sources, shape[0])
    table = np.where(sources == OUTSIDE, OUTSIDE, channel * math.prod(shape[1:]) + position)
    reshape = MoveStep("reshape", list(table.shape))
    if np.array_equal(table.ravel(), np.arange(math.prod(shape))):
        return [reshape]
    if (loops := _loops(table, shape)) is None:
        return [MoveStep("reshape", [math.prod(shape)]), *_picking(1, table.ravel(), math.prod(shape)), reshape]
    steps = [step for loop in loops for step in _picking(loop.axis + 1, loop.picks, shape[loop.axis])]
    if (order := [0, *(loop.axis + 1 for loop in loops)]) != sorted(order):
        steps.append(MoveStep("transpose", order))
    return steps if tuple(len(loop.picks) for loop in loops) == table.shape else [*steps, reshape]


def _loops(table: Ints, shape: Shape) -> list[_Loop] | None:
    """One for each axis of the input, outermost first; None if the table is no such nest."""
    if (table == OUTSIDE).all():
        return None
    first = np.unravel_index(table.flat[(table != OUTSIDE).argmax()], shape)
    loops: list[_Loop] = []
    free = list(range(len(shape)))
    rest = table.ravel()
    own_sizes = [size for size in table.shape if size > 1]
    while len(rest) > 1:
        lengths = [*(size for size in own_sizes[-1:] if len(rest) % size == 0), *divisors(len(rest))[:0:-1]]
        found = next(filter(None, (_innermost(rest, length, shape, free) for length in lengths)), None)
        if found is None:
            return None
        rest, loop = found
        loops.insert(0, loop)
        free.remove(loop.axis)
        own_sizes = own_sizes[:-1]
    for axis in free:
        loops.insert(sum(loop.axis < axis for loop in loops), _Loop(axis, np.array([first[axis]])))
    return loops


def _innermost(table: Ints, length: int, shape: Shape, free: list[int]) -> tuple[Ints, _Loop] | None:
    if (parts := split(table, length)) is None:
        return None
    outer, inner = parts
    row = (inner + outer[(outer != OUTSIDE).argmax()]).filled(OUTSIDE)
    inside, outside = (np.array(np.unravel_index(it[it != OUTSIDE], shape)) for it in (row, outer))
    moving, elsewhere = (np.flatnonzero(np.ptp(it, axis=1)).tolist() for it in (inside, outside))
    axes = [axis for axis in moving or free if axis in free and axis not in elsewhere]
    if len(moving) > 1 or not axes:
        return None
    picks = row.copy()
    picks[row != OUTSIDE] = inside[axes[-1]]
    return outer, _Loop(axes[-1], picks)


def _picking(axis: int, picks: Ints, size: int) -> list[MoveStep]:
    (inside,) = np.nonzero(picks != OUTSIDE)
    if not len(inside) or np.ptp(inside) >= len(inside):  # Zeros amid the rest come from one that is put at the end.
        return [MoveStep("pad", [0, 1], axis), MoveStep("gather", (picks % (size + 1)).tolist(), axis)]
    core = picks[inside].tolist()
    margins = [int(inside[0]), len(picks) - 1 - int(inside[-1])]
    bounds = [core[0], core[-1] + 1, core[1] - core[0] if len(core) > 1 else 1]
    if bounds[2] < 1 or core != list(range(*bounds)):
        steps = [MoveStep("gather", core, axis)]
    else:
        steps = [MoveStep("slice", bounds, axis)] if len(core) < size else []
    return [*steps, MoveStep("pad", margins, axis)] if any(margins) else steps
