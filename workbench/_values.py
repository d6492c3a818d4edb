"""The base of the frozen values that users build: layers, schedules, optimizers."""

import dataclasses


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
