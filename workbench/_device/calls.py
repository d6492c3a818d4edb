"""What a layer comes to in C: calls of kernels, with their constants, their memory and the work that they do."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench._graph.node import Node
from workbench._graph.shapes import round_up
from workbench._graph.store import Ints

_BYTES = {"int8_t": 1, "Entry": 1, "int16_t": 2, "uint16_t": 2}


@dataclass(frozen=True, eq=False)
class Constant:
    """An array, of structs if `values` has two axes; or one struct, whose fields are nested lists."""

    role: str
    type: str
    values: Any
    grouping: Any = None
    """For an array, the lengths of the rows in which it is best read. For an array of structs, how the fields nest."""

    @property
    def is_struct(self) -> bool:
        return isinstance(self.values, list)

    @property
    def key(self) -> object:
        """Layers with the same shape share its struct. Numbers never are, so sizes follow from the masks alone."""
        return (self.type, repr(self.values)) if self.role == "shape" else self

    @property
    def size(self) -> int:
        count = _leaves(self.values) if self.is_struct else self.values.size
        return round_up(count * _BYTES.get(self.type, 4), 4)


def _leaves(nested: Any) -> int:
    return sum(map(_leaves, nested)) if isinstance(nested, list) else 1


class Output(NamedTuple):
    """A pointer into a node's output."""

    name: str
    offset: int = 0


class Scratch(NamedTuple):
    """Memory for this call alone."""

    size: int
    type: str = "void"


Argument = Constant | Output | Scratch | int | str
"""A string is the name of a kernel."""
Work = dict[str, tuple[float, ...]]
"""For each kernel that runs, how often it does each of the things that `costs` has a price for."""


class Call(NamedTuple):
    kernel: str
    arguments: list[Argument]
    work: Work


@dataclass(frozen=True)
class Step:
    calls: list[Call]
    form: str = ""
    """For the reader of the C."""
    room: int = 0
    """The bytes that it may write, if more than its output has."""
    in_place: bool = False
    """Whether it can write over an input that nothing reads later, and that has the output's size or this room."""
    fused: Node | None = None
    """A later node whose output it writes in place of its own."""


def outputs_of(node: Node) -> list[Output]:
    """Its inputs, and then its own."""
    return [Output(it.name) for it in (*node.inputs, node)]


def integer_rows(*columns: Any) -> Ints:
    return np.column_stack(np.broadcast_arrays(*columns)).astype(np.int64)
