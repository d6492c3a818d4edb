"""What the Tuner keeps of a model that "Fit the budget" found, so that its row says what its verdict does."""

import dataclasses
import math
import re
from typing import Any, Self

from workbench._device.budget import UNITS, checked_limit, limit_text

FIT_BUTTON = "Fit the budget"
BEST = "best fit"
NARROW = "narrow dense"
_OUTDATED = {BEST: "earlier fit", NARROW: "earlier dense"}
"""What each label becomes when the budget has changed."""


@dataclasses.dataclass(frozen=True)
class Fit:
    """The budget that a model was found for, and its int8 scores on held-out samples.

    The fields are empty if the run's notes lack them.
    """

    limits: dict[str, float] = dataclasses.field(default_factory=dict)
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    original: dict[str, float] = dataclasses.field(default_factory=dict)
    """The original's mean scores on the same samples."""
    samples: str = ""
    search: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The call of `shrink` that found it, from `search_to_json`. It is empty if the search was stopped."""

    def to_json(self) -> dict[str, Any]:
        """The fit as JSON, which has no NaN, so a score without a value is left out."""
        scores = {name: value for name, value in self.scores.items() if math.isfinite(value)}
        return dataclasses.asdict(self) | {"scores": scores}

    @classmethod
    def from_json(cls, saved: Any) -> Self:
        try:
            limits = {name: checked_limit(name, saved["limits"][name]) for name in UNITS if name in saved["limits"]}
            scores, original = (
                {name: float(value) for name, value in saved[key].items()} for key in ("scores", "original")
            )
            return cls(limits, scores, original, str(saved["samples"]), dict(saved.get("search", {})))
        except (AttributeError, KeyError, TypeError, ValueError):
            return cls()


def limits_text(limits: dict[str, float]) -> str:
    return ", ".join(f"{limit_text(limit)} {UNITS[name]}" for name, limit in limits.items())


def relabelled(label: str, *, is_outdated: bool) -> str:
    """A fitted model's label, which is "best fit" only for the budget it was found for. A user's label stays."""
    changes = _OUTDATED if is_outdated else {earlier: current for current, earlier in _OUTDATED.items()}
    return changes.get(re.sub(r" \(\d+\)$", "", label), label)
