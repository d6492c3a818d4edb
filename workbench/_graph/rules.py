"""A back end's table: its rule for each kind of op."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from workbench._graph.node import Node, Op
from workbench._values import stock_class

_Result = TypeVar("_Result")
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class Rules(Generic[_Result]):
    """A rule takes the op, its node, and whatever the back end passes to `apply`. No op inherits another's rule."""

    def __init__(self, back_end: str) -> None:
        self._back_end = back_end
        self._rules: dict[type, Callable[..., _Result]] = {}

    def register(self, *kinds: type[Op]) -> Callable[[_Rule], _Rule]:
        def add(rule: _Rule) -> _Rule:
            self._rules |= dict.fromkeys(kinds, rule)
            return rule

        return add

    def apply(self, node: Node, *arguments: Any) -> _Result:
        rule = self._rules.get(stock_class(node.op))
        if rule is None:
            raise NotImplementedError(
                f"layer {node.name!r}: the {self._back_end} back end has no rule for {type(node.op).__name__}"
            )
        return rule(node.op, node, *arguments)
