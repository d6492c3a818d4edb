"""Sizes that are an int or one int per axis."""

from collections.abc import Sequence

import numpy as np

from workbench._checks import whole_number

Shape = tuple[int, ...]
Size = int | Sequence[int]
MAX_RANK = 3


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def checked_shape(name: str, value: Size) -> Shape:
    sizes = np.asarray(value, object).tolist() if is_sequence(value) else [value]
    if not sizes:
        raise ValueError(f"{name} ({value!r}) must have at least one axis")
    return tuple(whole_number(f"each size in {name}", size, minimum=1) for size in sizes)


def checked_size(name: str, value: Size, *, minimum: int = 1) -> int | Shape:
    if not is_sequence(value):
        return whole_number(name, value, minimum=minimum)
    sizes = np.asarray(value, object).tolist()
    if not 1 <= len(sizes) <= MAX_RANK:
        raise ValueError(f"{name} ({value!r}) must be an integer, or one integer for each of 1 to {MAX_RANK} axes")
    return tuple(whole_number(name, size, minimum=minimum) for size in sizes)


def per_axis(name: str, value: Size, rank: int) -> Shape:
    if isinstance(value, int):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{name} ({value}) must have one size for each of the input's {rank} spatial axes")
    return tuple(value)


def spatial_axes(input_shape: Shape) -> Shape:
    if not 1 <= len(input_shape) - 1 <= MAX_RANK:
        raise ValueError(
            f"the input (shape {input_shape} without the batch) must have 1 to {MAX_RANK} spatial axes, "
            "then the channels"
        )
    return input_shape[:-1]
