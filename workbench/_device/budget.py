"""What a device can spare, and what a network takes of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from workbench._checks import real_number, whole_number
from workbench._device.target import Target, checked_target, target_in_words
from workbench._graph.node import Node
from workbench._values import Replaceable

UNITS = {
    "flash_bytes": "bytes of flash",
    "ram_bytes": "bytes of RAM",
    "milliseconds": "milliseconds",
    "cycles": "cycles",
    "instructions": "instructions",
    "multiplies": "multiplies",
}
"""All that a budget can limit."""
TIMES = ("milliseconds", "cycles", "instructions")
"""The measures of a model's time. They are estimates, where the others are never under the truth."""


@runtime_checkable
class Deployable(Protocol):
    """A Network or a QuantizedNetwork, as far as a budget needs to know it."""

    def footprint(self, *, target: Target | None = None) -> Any: ...

    def _live_weights(self) -> dict[Node, int]: ...


@dataclass(frozen=True, repr=False, kw_only=True)
class Budget(Replaceable):
    """The flash, the RAM and the time that a device can spare for a model.

    Each limit applies to the entry of the same name in the network's `footprint` on the target, except for
    `multiplies`. A limit of None means no limit, and you must give at least one. For a network of recordings, the
    limits cover the whole stream, and a time is that of one push.

    Args:
        flash_bytes: The most flash for all that the C's header offers, which includes the weights and the code.
        ram_bytes: The most RAM for the arena (the C's working memory), the stack, the input and the output.
        milliseconds: The longest time for one sample on a board. It needs a target with `mhz`.
        cycles: The most cycles for one sample, with memory that never makes the core wait.
        instructions: The most instructions for one sample.
        multiplies: The most multiplications by live weights for one sample.
        target: The processor. None means the one that `shrink` found a model for, or else `Target()`.

    Raises:
        TypeError: If a limit other than `milliseconds` is not a whole number, or `target` is not a `Target`.
        ValueError: If there is no limit, if a limit is not above 0, or if `milliseconds` is given and the target has no
            clock rate.

    Example:
        >>> Budget(flash_bytes=16_000, milliseconds=8, target=Target("cortex-m4", mhz=64))
        Budget(flash_bytes=16000, milliseconds=8, target=Target('cortex-m4', mhz=64))
    """

    flash_bytes: int | None = None
    ram_bytes: int | None = None
    milliseconds: float | None = None
    cycles: int | None = None
    instructions: int | None = None
    multiplies: int | None = None
    target: Target | None = None

    def __post_init__(self) -> None:
        target = checked_target(self.target)
        if not (limits := limits_of(self)):
            raise ValueError(f"a Budget must limit at least one of {', '.join(UNITS)}")
        self._set(**{name: checked_limit(name, limit) for name, limit in limits.items()})
        if self.milliseconds is not None and target.mhz is None:
            raise ValueError(
                f"milliseconds ({self.milliseconds}) needs a clock rate: give a target that has one, such as "
                f"target=wb.{target.replace(mhz=64)!r}, or limit cycles instead"
            )

    def fits(self, network: Deployable) -> bool:
        """Say whether a network is within every limit.

        Args:
            network: A `Network` or a `QuantizedNetwork`. A float network is counted with the bits that `shrink` chose
                for it, or else with 8.

        Returns:
            True if no limit is exceeded. Unlike `shrink`, this leaves no margin for the error in an estimated time.

        Raises:
            TypeError: If `network` is neither a `Network` nor a `QuantizedNetwork`.
        """
        if not isinstance(network, Deployable):
            raise TypeError(f"network ({network!r:.60}) must be a Network, such as run.network, or a QuantizedNetwork")
        return load(usage_of(network, self.target), limits_of(self)) <= 1


def checked_limit(name: str, limit: object) -> float:
    if name != "milliseconds":
        return whole_number(name, limit, minimum=1)
    time = real_number(name, limit, above=0)
    return int(time) if time.is_integer() else time


def limits_of(budget: Budget) -> dict[str, float]:
    return {name: limit for name in UNITS if (limit := getattr(budget, name)) is not None}


def cost_types(target: Target) -> dict[str, str]:
    """The costs that are known on the target, with the types of their columns in a table."""
    names = [name for name in UNITS if name != "milliseconds" or target.mhz is not None]
    return {name: "float64" if name == "milliseconds" else "Int64" for name in names}


def live_counts(network: Deployable) -> dict[str, int]:
    """The count of a network's weights that are `alive`, and their `multiplies` for one sample."""
    alive = network._live_weights()  # noqa: SLF001
    return {"alive": sum(alive.values()), "multiplies": sum(count * node.weight_uses for node, count in alive.items())}


def usage_of(network: Deployable, target: Target | None = None) -> dict[str, float]:
    figures = network.footprint(target=target).to_dict() | live_counts(network)
    return {name: figures[name] for name in UNITS if name in figures}


def load(usage: Mapping[str, float], limits: Mapping[str, float]) -> float:
    """The largest share that is used of any limit."""
    return max((usage[name] / limit for name, limit in limits.items()), default=0.0)


def amount_text(name: str, amount: float) -> str:
    """A count with all its digits, or a time with at least three.

    >>> [amount_text("milliseconds", it) for it in (0.0123456, 7.996, 8.5, 1234.5678)], amount_text("cycles", 45678.0)
    (['0.0123', '8', '8.5', '1,235'], '45,678')
    """
    if name != "milliseconds" or not 0 < amount < 100:
        return f"{amount:,.0f}"
    return f"{amount:.{2 - math.floor(math.log10(amount))}f}".rstrip("0").rstrip(".")


def limit_text(limit: float) -> str:
    """A limit with all the digits that the user gave."""
    return f"{limit:,.15g}"


def in_words(usage: Mapping[str, float], limits: Mapping[str, float], target: Target) -> str:
    """The usage in words, such as "7,900 of 8,000 bytes of flash, 900 bytes of RAM and 31,000 cycles on a Cortex-M4".

    It has the memory, the time, and whatever else is limited.
    """
    shown = {"flash_bytes", "ram_bytes", "cycles" if target.mhz is None else "milliseconds", *limits}
    parts = [
        f"{amount_text(name, usage[name])}{f' of {limit_text(limits[name])}' if name in limits else ''} {unit}"
        for name, unit in UNITS.items()
        if name in shown
    ]
    return f"{', '.join(parts[:-1])} and {parts[-1]} on {target_in_words(target)}"
