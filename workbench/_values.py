"""The base of the frozen values that users build: layers, schedules, optimizers."""

import dataclasses
from collections.abc import Iterator, Mapping
from inspect import getattr_static
from typing import Any, Self, TypeVar

_Key = TypeVar("_Key")


@dataclasses.dataclass(frozen=True, repr=False)
class Value:
    """A frozen value. Subclass it with `@dataclass(frozen=True, repr=False)`, and check fields in `__post_init__`."""

    def _set(self, **fields: object) -> None:
        """Replace fields by their checked, canonical form, so that equal values compare equal."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        positional = []
        keywords = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not field.init or (field.default is not dataclasses.MISSING and value == field.default):
                continue
            if field.kw_only:
                keywords.append(f"{field.name}={value!r}")
            else:
                positional.append(repr(value))
        return f"{type(self).__name__}({', '.join(positional + keywords)})"


def stock_class(value: Value) -> type[Value]:
    """The nearest of this package's own classes that the value is an instance of."""
    return next(kind for kind in type(value).__mro__ if kind.__module__.startswith("workbench."))


def final_classes(base: type[Value]) -> dict[str, type[Value]]:
    """This package's classes under `base` that values are made of: those that have no subclass of its own.

    A private class serves one pass alone, and no file may name it.
    """
    children = [kind for kind in base.__subclasses__() if kind.__module__.startswith("workbench.")]
    found = {name: kind for child in children for name, kind in final_classes(child).items()}
    return found or ({} if base.__name__.startswith("_") else {base.__name__: base})


def overridden(value: Value) -> list[str]:
    """What a user's subclass has replaced, so that it may no longer act as its `stock_class`. Defaults do not count."""
    stock = stock_class(value)
    if type(value) is stock:
        return []
    fields = {field.name for field in dataclasses.fields(stock)}
    names = [name for name in dir(stock) if not name.startswith(("__", "_abc_")) and name not in fields]
    return [name for name in names if getattr_static(value, name) is not getattr_static(stock, name)]


class FrozenMapping(Mapping[_Key, float]):
    """A dict that can be hashed and cannot be changed."""

    def __init__(self, items: Mapping[_Key, float]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: _Key) -> float:
        return self._items[key]

    def __iter__(self) -> Iterator[_Key]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


class Replaceable(Value):
    """A value with a public `replace`."""

    def replace(self, **changes: Any) -> Self:
        """Make a copy with some arguments changed, which is checked like a new object.

        Args:
            **changes: New values for any arguments of this class.

        Returns:
            The copy. This object stays as it is.

        Raises:
            TypeError: If a name is not an argument of this class, or a value has the wrong type.
            ValueError: If the new arguments are not valid.
        """
        valid = [field.name for field in dataclasses.fields(self)]
        for name in changes:
            if name not in valid:
                raise TypeError(f"{type(self).__name__} has no argument {name!r}; it has {', '.join(valid)}")
        return dataclasses.replace(self, **changes)
