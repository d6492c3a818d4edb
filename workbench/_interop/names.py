"""Names that must not collide."""

from collections.abc import Callable
from itertools import count


def free_name(wanted: str, taken: Callable[[str], bool]) -> str:
    """`wanted`, or else the first of `wanted_2`, `wanted_3`... that is not taken."""
    candidates = (wanted if number == 1 else f"{wanted}_{number}" for number in count(1))
    return next(name for name in candidates if not taken(name))
