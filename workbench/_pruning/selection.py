"""What every pattern has in common: a selector is given scores, and picks the weights to prune."""

import abc
from dataclasses import dataclass, field

import numpy as np

from workbench._forking import cached_property
from workbench._graph.store import Bools, Buffer, Doubles, Ints
from workbench._pruning.allocation import Allocation
from workbench._pruning.criteria import Scores
from workbench._pruning.live import Positions
from workbench._pruning.preview import Bottleneck


@dataclass(frozen=True)
class LiveWeights:
    """One layer's live weights at a cut, and their scores in the same order."""

    mask: Bools
    scores: Scores

    @cached_property
    def positions(self) -> Positions:
        return np.flatnonzero(self.mask)


@dataclass(frozen=True)
class Selection:
    """The result of one cut. Layers are numbered by their place among those being pruned."""

    masks: dict[int, Bools]
    """The new masks of the layers that changed."""
    floored: set[int] = field(default_factory=set)
    """Layers that would have lost more but for their floor."""
    cleared: dict[tuple[str, Buffer], Bools] = field(default_factory=dict)


@dataclass(frozen=True)
class Forecast:
    """What a run's cuts will leave, as far as that is known without scores."""

    alive: Ints
    """The total number of live weights after each cut."""
    floored: set[int]
    """Layers known to end at their floor."""
    uncertainty: str | None = None
    """Why `alive` is an estimate, if it is one."""
    bottlenecks: tuple[Bottleneck, ...] = ()


class Selector(abc.ABC):
    """Picks the weights to prune under one pattern. A cut is `final` if it goes to the schedule's final sparsity.

    Groups go weakest first. An earlier cut stops at the first group too large for what is left of its count: if it
    went on to smaller ones, frequent small cuts would only ever take small groups, whatever their scores. A final
    cut of blocks does go on, to end as near the target as it can.
    """

    def __init__(self, allocation: Allocation, floors: Ints) -> None:
        self.allocation = allocation
        self.floors = floors

    @abc.abstractmethod
    def select(self, layers: list[LiveWeights], sparsity: float, final: bool) -> Selection: ...

    @abc.abstractmethod
    def forecast(self, sparsities: Doubles, final: Bools) -> Forecast:
        """The outcome of a run's cuts, of which there is at least one, without any scores."""

    def _surplus(self, layers: list[LiveWeights], sparsity: float) -> int:
        """The total number of weights that the cut may prune."""
        wanted = int(self.allocation.wanted(np.array([sparsity]))[0])
        return max(0, sum(len(layer.scores) for layer in layers) - wanted)

    def _ending_at(self, minimums: Ints, sparsity: float) -> set[int]:
        """The layers that are sure to be cut down to `minimums`."""
        last = np.array([sparsity])
        if self.allocation.is_global:
            at_minimum = np.full(len(minimums), self.allocation.wanted(last)[0] <= minimums.sum())
        else:
            at_minimum = self.allocation.quotas(last, minimums)[0] <= minimums
        return set(np.flatnonzero(at_minimum & (minimums < self.allocation.start)).tolist())
