"""Argument checks. Each returns a plain Python value, or raises with the argument, the rule and the value."""

import math
import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np


def whole_number(name: str, value: object, *, minimum: int | None = 0) -> int:
    # The test for Integral alone is slow enough to show in a pool's backward pass.
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} ({value!r}) must be an integer")
    number = int(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} ({number}) must be at least {minimum}")
    return number


def _as_float(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} ({value!r}) must be a number")
    return float(value)


def real_number(
    name: str,
    value: object,
    *,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    below: float | None = None,
) -> float:
    """A finite number; `minimum` and `maximum` are inclusive, `above` and `below` are not."""
    number = _as_float(name, value)
    if not math.isfinite(number):
        raise ValueError(f"{name} ({value}) must be finite")
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} ({value}) must be at least {minimum}")
    if above is not None and number <= above:
        raise ValueError(f"{name} ({value}) must be greater than {above}")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} ({value}) must be at most {maximum}")
    if below is not None and number >= below:
        raise ValueError(f"{name} ({value}) must be less than {below}")
    return number


def fraction(name: str, value: object) -> float:
    number = _as_float(name, value)
    if not 0.0 <= number <= 1.0:
        hint = f"; for {number:g}% write {number / 100:g}" if 2 <= number <= 100 else ""
        raise ValueError(f"{name} ({value}) must be between 0.0 and 1.0{hint}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} ({value!r}) must be True or False")
    return bool(value)


def one_of(name: str, value: object, options: Iterable[str]) -> str:
    valid = list(options)
    if not isinstance(value, str) or value not in valid:
        raise ValueError(f"{name} ({value!r}) must be one of {', '.join(map(repr, valid))}")
    return value


def as_unicode(text: str) -> str:
    """The text with each lone surrogate, which no file or browser takes, spelt out as its escape."""
    return text.encode("utf-8", "backslashreplace").decode()


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Put the subject, such as a layer, in front of the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from None


def checked_layer_names(argument: str, names: object) -> tuple[str, ...]:
    if isinstance(names, str):
        return (names,)
    if not isinstance(names, Iterable):
        raise TypeError(f"{argument} ({names!r}) must be a list of layer names")
    listed = list(names)
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{argument} must hold layer names, which are strings, not {name!r}")
    return tuple(sorted(set(map(str, listed))))
