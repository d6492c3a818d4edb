"""What a device can spare, and what a network takes of it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from workbench._checks import whole_number
from workbench._graph.node import Node
from workbench._values import Replaceable

UNITS = {
    "flash_bytes": "bytes of flash",
    "ram_bytes": "bytes of RAM",
    "instructions": "instructions",
    "multiplies": "multiplies",
}


@runtime_checkable
class Deployable(Protocol):
    """A Network or a QuantizedNetwork, as far as a budget needs to know it."""

    def footprint(self) -> Any: ...

    def _live_weights(self) -> dict[Node, int]: ...


@dataclass(frozen=True, repr=False, kw_only=True)
class Budget(Replaceable):
    """Limits on a network's `footprint()`, and on its live multiplies for one sample. At least one must be given.

    Flash covers all that the C's header offers. RAM covers the arena, the stack, the input and the output.

    >>> Budget(flash_bytes=16_000)
    Budget(flash_bytes=16000)
    """

    flash_bytes: int | None = None
    ram_bytes: int | None = None
    instructions: int | None = None
    multiplies: int | None = None

    def __post_init__(self) -> None:
        if not (limits := limits_of(self)):
            raise ValueError(f"a Budget must limit at least one of {', '.join(UNITS)}")
        self._set(**{name: whole_number(name, limit, minimum=1) for name, limit in limits.items()})

    def fits(self, network: Deployable) -> bool:
        """Whether the network is within every limit."""
        if not isinstance(network, Deployable):
            raise TypeError(f"network ({network!r:.60}) must be a Network, such as run.network, or a QuantizedNetwork")
        return load(usage_of(network), limits_of(self)) <= 1


def limits_of(budget: Budget) -> dict[str, int]:
    return {name: limit for name, limit in dataclasses.asdict(budget).items() if limit is not None}


def live_counts(network: Deployable) -> dict[str, int]:
    """The count of a network's weights that are `alive`, and their `multiplies` for one sample."""
    alive = network._live_weights()  # noqa: SLF001
    return {"alive": sum(alive.values()), "multiplies": sum(count * node.weight_uses for node, count in alive.items())}


def usage_of(network: Deployable) -> dict[str, int]:
    figures = network.footprint().to_dict() | live_counts(network)
    return {name: figures[name] for name in UNITS}


def load(usage: Mapping[str, float], limits: Mapping[str, float]) -> float:
    """The largest share that is used of any limit."""
    return max((usage[name] / limit for name, limit in limits.items()), default=0.0)


def in_words(usage: Mapping[str, float], limits: Mapping[str, int]) -> str:
    """The usage in words, such as "7,900 of 8,000 bytes of flash, 900 bytes of RAM and 31,000 instructions"."""
    names = [name for name in UNITS if name in limits or name != "multiplies"]
    parts = [f"{usage[it]:,.0f}{f' of {limits[it]:,}' if it in limits else ''} {UNITS[it]}" for it in names]
    return f"{', '.join(parts[:-1])} and {parts[-1]}"
