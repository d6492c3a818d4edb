"""A model for one input shape, as a list of nodes that may each read any earlier ones."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from workbench._graph.node import Layer, Node, Op
from workbench._graph.store import GRADIENT_OF
from workbench._values import stock_class

_T = TypeVar("_T")
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class Graph:
    """A model's `nodes` in running order, after its `input`. The last gives the output; the `weighted` have masks.

    `source` is the container that the graph was built from, if any.
    """

    def __init__(self, input: Node, nodes: Iterable[Node], source: Layer | None = None) -> None:
        self.input = input
        self.nodes = tuple(nodes)
        self.source = source
        self.output = self.nodes[-1]
        self.input_shape = input.output_shape
        self.output_shape = self.output.output_shape
        self.weighted = tuple(node for node in self.nodes if node.weight_count)
        self.readers: dict[str, list[Node]] = {input.name: []}
        """The nodes that read each node's output, by its name. They are in order, and listed once for each read."""
        self._by_name = {input.name: input}
        for node in self.nodes:
            if not node.inputs:
                raise ValueError(f"layer {node.name!r} must read the input or an earlier layer")
            for earlier in node.inputs:
                if self._by_name.get(earlier.name) is not earlier:
                    raise ValueError(f"layer {node.name!r} reads {earlier.name!r}, which does not come before it")
                self.readers[earlier.name].append(node)
            if node.name in self._by_name:
                raise ValueError(f"name ({node.name!r}) must be unique in a model")
            self._by_name[node.name] = node
            self.readers[node.name] = []
        if unread := [node.name for node in self.nodes[:-1] if not self.readers[node.name]]:
            raise ValueError(f"layer {unread[0]!r} must lead to the model's output, but nothing reads it")

    def __getitem__(self, name: str) -> Node:
        return self._by_name[name]

    def propagate(self, start: _T, step: Callable[[Node, list[_T]], _T]) -> dict[str, _T]:
        """A value for each node, by name: `start` for the input, and for the others `step` of their inputs' values."""
        values = {self.input.name: start}
        for node in self.nodes:
            values[node.name] = step(node, [values[earlier.name] for earlier in node.inputs])
        return values

    def with_ops(self, ops: Mapping[str, Op]) -> "Graph":
        """A copy of the graph with other ops at the nodes of those names."""
        if not ops:
            return self
        nodes = self.propagate(self.input, lambda node, inputs: Node(node.name, ops.get(node.name, node.op), inputs))
        return Graph(self.input, list(nodes.values())[1:])

    @property
    def trunk(self) -> list[Node]:
        """The nodes that every path from the input to the output passes through."""
        trunk = []
        unread = len(self.readers[self.input.name])
        for node in self.nodes:
            unread -= len(node.inputs)
            if not unread:
                trunk.append(node)
            unread += len(self.readers[node.name])
        return trunk

    @property
    def parameter_count(self) -> int:
        shapes = (node.parameter_shapes for node in self.nodes)
        return sum(math.prod(shape[key]) for shape in shapes for key in GRADIENT_OF if key in shape)

    @property
    def output_count(self) -> int:
        """The number of values that all nodes give for one sample."""
        return sum(math.prod(node.output_shape) for node in self.nodes)


class Rules(Generic[_T]):
    """A back end's table, with its rule for each kind of op. No op inherits another's rule.

    A rule takes the op, its node, and whatever the back end passes to `apply`.
    """

    def __init__(self, back_end: str) -> None:
        self._back_end = back_end
        self._rules: dict[type, Callable[..., _T]] = {}

    def register(self, *kinds: type[Op]) -> Callable[[_Rule], _Rule]:
        def add(rule: _Rule) -> _Rule:
            self._rules |= dict.fromkeys(kinds, rule)
            return rule

        return add

    def apply(self, node: Node, *arguments: Any) -> _T:
        rule = self._rules.get(stock_class(node.op))
        if rule is None:
            raise NotImplementedError(
                f"layer {node.name!r}: the {self._back_end} back end has no rule for {type(node.op).__name__}"
            )
        return rule(node.op, node, *arguments)
