"""The base of the frozen values that users build: layers, schedules, optimizers."""

import dataclasses
from inspect import getattr_static


@dataclasses.dataclass(frozen=True, repr=False)
class Value:
    """Subclass with `@dataclass(frozen=True, repr=False)`, and check the fields in `__post_init__`."""

    def _set(self, **fields: object) -> None:
        """Replace fields by their checked, canonical form, so that equal values compare equal."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        positional, keywords = [], []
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


def overridden(value: Value) -> list[str]:
    """What a user's subclass has replaced, so that it may no longer act as its `stock_class`. Defaults do not count."""
    stock = stock_class(value)
    if type(value) is stock:
        return []
    fields = {field.name for field in dataclasses.fields(stock)}
    names = [name for name in dir(stock) if not name.startswith(("__", "_abc_")) and name not in fields]
    return [name for name in names if getattr_static(value, name) is not getattr_static(stock, name)]
