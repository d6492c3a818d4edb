"""Dynamic sparse training: the masks move, and each layer's count of live weights stays."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from workbench._checks import one_of, real_number, whole_number
from workbench._graph.store import Bools, Doubles, Floats, Ints
from workbench._values import Replaceable

_RANDOM_STREAM = 0x67726F77  # keeps these draws apart from the others made from the run's seed
_MAX_UPDATES = 10**7
REGROW_METHODS = {"gradient": "by gradient", "random": "at random"}


@dataclass(frozen=True, repr=False, kw_only=True)
class Regrow(Replaceable):
    """The options of regrowth, in which pruned weights come back in place of weak ones.

    At each update, every layer drops its smallest live weights, whatever the criterion, and revives as many pruned
    ones. So its count of live weights does not change. A layer never moves more weights than it has pruned ones. A
    revived weight and its optimizer state start at 0. If a step has both a cut and an update, the cut comes first.

    Args:
        every: The number of steps from the schedule's first cut to the first update, and between updates.
        share: The share of a layer's live weights that an update moves, above 0 and at most 1. This is its value at the
            first cut, from which it falls to 0 along half a cosine.
        until_step: The step at which the share reaches 0. None means three quarters of the run. A `TorchPruner` does
            not know the length of your loop, so it needs a number.
        by: "gradient" revives the weights with the largest gradients on the batch that is about to train (RigL; Evci et
            al., 2020). Those gradients are computed only for updates, on a dense copy of the network. "random" revives
            any weights (SET; Mocanu et al., 2018).

    Raises:
        TypeError: If an argument has the wrong type, such as a step that is not a whole number.
        ValueError: If an argument is out of its range.

    Example:
        >>> Regrow(by="random", every=50)
        Regrow(every=50, by='random')
    """

    every: int = 100
    share: float = 0.3
    until_step: int | None = None
    by: Literal["gradient", "random"] = "gradient"

    def __post_init__(self) -> None:
        self._set(
            every=whole_number("every", self.every, minimum=1),
            share=real_number("share", self.share, above=0, maximum=1),
            until_step=None if self.until_step is None else whole_number("until_step", self.until_step, minimum=1),
            by=one_of("by", self.by, REGROW_METHODS),
        )


class Regrowth:
    """The steps and shares of one run's regrowth updates, and the masks that they give."""

    def __init__(self, regrow: Regrow, first_cut: int, total_steps: int, seed: int) -> None:
        self.regrow = regrow
        self._first_cut = first_cut
        self._seed = seed
        self._until = 3 * total_steps // 4 if regrow.until_step is None else regrow.until_step
        steps = range(first_cut + regrow.every, min(self._until, total_steps), regrow.every)
        if len(steps) > _MAX_UPDATES:
            raise ValueError(f"regrow ({regrow!r}) comes to {len(steps):,} updates, over the limit of {_MAX_UPDATES:,}")
        self.steps: Ints = np.array(steps, np.int64)
        # Python's cosine, since NumPy's may round by an element's place in the array.
        phases = (math.pi * (step - first_cut) / (self._until - first_cut) for step in steps)
        self.shares: Doubles = np.array([regrow.share * (1 + math.cos(phase)) / 2 for phase in phases])

    def share_at(self, step: int) -> float:
        """The share of live weights that move at that step; 0 where there is no update."""
        index = int(self.steps.searchsorted(step))
        return float(self.shares[index]) if index < len(self.steps) and self.steps[index] == step else 0.0

    def moved(
        self, step: int, layer_index: int, weights: Floats, before: Bools, mask: Bools, gradients: Floats | None
    ) -> Bools:
        """A layer's mask after this step's update. What this step's cut took from `before` is not revived yet."""
        live = np.flatnonzero(mask)
        count = min(round(self.share_at(step) * len(live)), before.size - int(np.count_nonzero(before)))
        if count == 0:
            return mask
        rng = np.random.default_rng([_RANDOM_STREAM, step, layer_index, self._seed])
        if gradients is None:
            revived = _sample_pruned(before.size, live if mask is before else np.flatnonzero(before), count, rng)
        else:
            revived = _top_k(np.where(before, -1, np.abs(gradients)).ravel(), count, rng)
        moved = mask.copy()
        moved.put(live[_top_k(-np.abs(weights.take(live)), count, rng)], False)
        moved.put(revived, True)
        return moved

    def warnings(self) -> list[str]:
        if len(self.steps):
            return []
        return [
            f"Nothing will regrow: the first update would come at step {self._first_cut + self.regrow.every}, and "
            "regrowth or the run ends before that. Lower every, raise until_step, or cut earlier."
        ]

    def describe(self, before_step: float = math.inf) -> str:
        """A line on the updates before that step."""
        done = int(self.steps.searchsorted(before_step))
        if not done:
            return f"Regrowth {REGROW_METHODS[self.regrow.by]}: no updates"
        first, last = (f"step {self.steps[index]:,} ({self.shares[index]:.1%})" for index in (0, done - 1))
        when = f"1 update, at {first}" if done == 1 else f"{done:,} updates, from {first} to {last}"
        return f"Regrowth {REGROW_METHODS[self.regrow.by]}: {when}"


def _sample_pruned(size: int, live: Ints, count: int, rng: np.random.Generator) -> Ints:
    """`count` random pruned positions.

    The nth pruned position is n plus the live ones before it, so no list of the many pruned ones is needed.
    """
    ranks = np.sort(rng.choice(size - len(live), count, replace=False, shuffle=False))
    return ranks + np.searchsorted(live - np.arange(len(live)), ranks, side="right")


def _top_k(scores: Floats, count: int, rng: np.random.Generator) -> Ints:
    """The positions of the `count` largest scores.

    Ties are broken at random: dead neurons give many zeros, and the first of them would get every weight.
    """
    scores[np.isnan(scores)] = 0  # The loop will say that training has diverged.
    threshold = np.partition(scores, -count)[-count]
    above = np.flatnonzero(scores > threshold)
    return np.concatenate([above, rng.choice(np.flatnonzero(scores == threshold), count - len(above), replace=False)])
