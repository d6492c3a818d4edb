"""What schedules and `Pruning` need to be frozen values."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

from workbench._values import Value

Key = TypeVar("Key")


class FrozenMapping(Mapping[Key, float]):
    """A dict that can be hashed and cannot be changed."""

    def __init__(self, items: Mapping[Key, float]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: Key) -> float:
        return self._items[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


class Replaceable(Value):
    def replace(self, **changes: Any) -> Self:
        """A copy with some arguments changed, checked like a new one."""
        valid = [field.name for field in dataclasses.fields(self)]
        for name in changes:
            if name not in valid:
                raise TypeError(f"{type(self).__name__} has no argument {name!r}; it has {', '.join(valid)}")
        return dataclasses.replace(self, **changes)
