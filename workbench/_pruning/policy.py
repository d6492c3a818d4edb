"""All that the training loop knows of pruning: a policy looks at a session and returns an edit, in NumPy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from workbench._graph.store import Bools, Floats, Ints, Key

Weights = Mapping[str, tuple[Floats, Bools]]
"""The weights, 0 where pruned, and the mask of each layer that can be pruned."""


@dataclass(frozen=True)
class Edit:
    """A change between two steps. A weight that a mask prunes or revives starts from 0, as does its optimizer state."""

    masks: Mapping[str, Bools] = field(default_factory=dict)
    """The new masks of the layers that change."""
    cleared: Mapping[Key, Bools] = field(default_factory=dict)
    """Entries of biases, scales and shifts that go to 0, with their optimizer state."""
    values: Mapping[Key, Floats] = field(default_factory=dict)
    """Whole parameters to put in place of the present ones."""


class Probe(Protocol):
    @property
    def gradients(self) -> Floats: ...
    @property
    def inputs(self) -> Floats: ...


class Observable(Protocol):
    """What a policy may ask of a session. Asking changes nothing."""

    def weights(self) -> Weights: ...

    def probe(self, step: int, batch: Ints) -> Mapping[str, Probe]:
        """The gradients and inputs that this step would see at each layer that can be pruned."""

    def dense_gradients(self, step: int, batch: Ints) -> Mapping[str, Floats]:
        """The weight gradients that this step would see, for pruned weights too."""


class MagnitudeCuts(NamedTuple):
    """A policy that only drops the smallest weights, described so that an engine can carry it out by itself."""

    groups: Sequence[Mapping[str, int]]
    """Layers that compete for one number of survivors, each with the number that it must keep."""
    targets: Callable[[int, int], Ints]
    """A function of (start, stop) that gives the weights left by each step's cut, or -1, as (steps, groups)."""


class Decisions(NamedTuple):
    """What decides a policy's edits. Two with equal `rule` make the same edits for as long as their `rows` agree.

    There is a row for each step at which anything may change: the step, then all else that decides the change.
    """

    rule: object
    rows: Ints


class Policy(Protocol):
    @property
    def steps(self) -> Ints:
        """The steps before which the policy edits, ascending."""

    @property
    def magnitude_cuts(self) -> MagnitudeCuts | None: ...

    @property
    def decisions(self) -> Decisions: ...

    def edit(self, session: Observable, step: int, batch: Ints) -> Edit:
        """The edit of one of `steps`, whose batch is about to train."""


def first_difference(a: Policy | None, b: Policy | None) -> int | None:
    """The first step at which two policies for one model may edit differently; None if they never do."""
    decisions = [policy.decisions for policy in (a, b) if policy is not None]
    shared = 0
    if len(decisions) == 2 and decisions[0].rule == decisions[1].rule:
        common_rows = min(len(rows) for _, rows in decisions)
        differs = (decisions[0].rows[:common_rows] != decisions[1].rows[:common_rows]).any(axis=1)
        shared = int(np.append(differs, True).argmax())
    return min((int(rows[shared, 0]) for _, rows in decisions if shared < len(rows)), default=None)
