"""Breaks a `Move` op into the slices, pads, gathers, transposes and reshapes that other tools have, channels first."""

import math
from typing import Literal, NamedTuple

import numpy as np

from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, Shape
from workbench._graph.store import Ints
from workbench._interop.channels_first import channels_first
from workbench._ops.reshape import divisors, sources_of, split


class MoveStep(NamedTuple):
    """One operation of a move.

    `values` are a slice's start, stop and step, a pad's before and after, a gather's indices, a transpose's order or a
    reshape's shape. Axes and orders count the batch; a shape leaves it out.
    """

    kind: Literal["slice", "pad", "gather", "transpose", "reshape"]
    values: list[int]
    axis: int = 0


class _Loop(NamedTuple):
    """An axis of the output that picks indices along one axis of the input."""

    axis: int
    indices: Ints


def move_steps(node: Node) -> list[MoveStep]:
    shape = channels_first(node.input_shape)
    sources = np.moveaxis(sources_of(node), -1, 0)
    position, channel = np.divmod(sources, shape[0])
    table = np.where(sources == OUTSIDE, OUTSIDE, channel * math.prod(shape[1:]) + position)
    reshape = MoveStep("reshape", list(table.shape))
    if np.array_equal(table.ravel(), np.arange(math.prod(shape))):
        return [reshape]
    if (loops := _loops(table, shape)) is None:
        return [MoveStep("reshape", [math.prod(shape)]), *_index_steps(1, table.ravel(), math.prod(shape)), reshape]
    steps = [step for loop in loops for step in _index_steps(loop.axis + 1, loop.indices, shape[loop.axis])]
    if (order := [0, *(loop.axis + 1 for loop in loops)]) != sorted(order):
        steps.append(MoveStep("transpose", order))
    return steps if tuple(len(loop.indices) for loop in loops) == table.shape else [*steps, reshape]


def _loops(table: Ints, shape: Shape) -> list[_Loop] | None:
    """The table as a nest of loops, one for each axis of the input and outermost first; None if it is no such nest."""
    if (table == OUTSIDE).all():
        return None
    first = np.unravel_index(table.flat[(table != OUTSIDE).argmax()], shape)
    loops: list[_Loop] = []
    free = list(range(len(shape)))
    rest = table.ravel()
    output_sizes = [size for size in table.shape if size > 1]
    while len(rest) > 1:
        lengths = [*(size for size in output_sizes[-1:] if len(rest) % size == 0), *divisors(len(rest))[:0:-1]]
        candidates = (_innermost(rest, length, shape, free) for length in lengths)
        found = next(filter(None, candidates), None)
        if found is None:
            return None
        rest, loop = found
        loops.insert(0, loop)
        free.remove(loop.axis)
        output_sizes = output_sizes[:-1]
    for axis in free:
        loops.insert(sum(loop.axis < axis for loop in loops), _Loop(axis, np.array([first[axis]])))
    return loops


def _innermost(table: Ints, length: int, shape: Shape, free: list[int]) -> tuple[Ints, _Loop] | None:
    """Split off an innermost loop of that length along a free axis. Return the outer table and the loop, or None."""
    if (parts := split(table, length)) is None:
        return None
    outer, inner = parts
    row = (inner + outer[(outer != OUTSIDE).argmax()]).filled(OUTSIDE)
    inner_coordinates = np.array(np.unravel_index(row[row != OUTSIDE], shape))
    outer_coordinates = np.array(np.unravel_index(outer[outer != OUTSIDE], shape))
    inner_axes = np.flatnonzero(np.ptp(inner_coordinates, axis=1)).tolist()
    outer_axes = np.flatnonzero(np.ptp(outer_coordinates, axis=1)).tolist()
    axes = [axis for axis in inner_axes or free if axis in free and axis not in outer_axes]
    if len(inner_axes) > 1 or not axes:
        return None
    indices = row.copy()
    indices[row != OUTSIDE] = inner_coordinates[axes[-1]]
    return outer, _Loop(axes[-1], indices)


def _index_steps(axis: int, indices: Ints, size: int) -> list[MoveStep]:
    """The steps that take those indices along one axis, with zeros for OUTSIDE."""
    (inside,) = np.nonzero(indices != OUTSIDE)
    if not len(inside) or np.ptp(inside) >= len(inside):  # Zeros amid the rest come from one that is put at the end.
        return [MoveStep("pad", [0, 1], axis), MoveStep("gather", (indices % (size + 1)).tolist(), axis)]
    core = indices[inside].tolist()
    margins = [int(inside[0]), len(indices) - 1 - int(inside[-1])]
    bounds = [core[0], core[-1] + 1, core[1] - core[0] if len(core) > 1 else 1]
    if bounds[2] < 1 or core != list(range(*bounds)):
        steps = [MoveStep("gather", core, axis)]
    else:
        steps = [MoveStep("slice", bounds, axis)] if len(core) < size else []
    return [*steps, MoveStep("pad", margins, axis)] if any(margins) else steps
