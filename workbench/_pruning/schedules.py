"""Schedules, which say when to cut and to what sparsity."""

import abc
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from workbench._checks import fraction, real_number, whole_number
from workbench._graph.store import Doubles, Ints
from workbench._memory import check_fits
from workbench._values import FrozenMapping, Replaceable, overridden

_MAX_STEP = 2**53  # beyond it, float64 cannot tell one step from the next
_MAX_CUTS = 10**8
_BYTES_PER_CUT = 80
_MAX_SUBCLASS_STEPS = 10**6  # a user's subclass is called for each step


def _checked_step(name: str, value: object) -> int:
    step = whole_number(name, value)
    if step > _MAX_STEP:
        raise ValueError(f"{name} ({step}) must be at most {_MAX_STEP}")
    return step


def _check_cut_count(count: int) -> None:
    advice = "cut less often: raise frequency, or lower rounds"
    if count > _MAX_CUTS:
        raise ValueError(f"the schedule makes {count:,} cuts, over the limit of {_MAX_CUTS:,}; {advice}")
    check_fits(_BYTES_PER_CUT * count, f"a schedule of {count:,} cuts", advice=advice)


class Schedule(Replaceable, abc.ABC):
    """The base of all schedules, which say at which steps to cut and to what sparsity.

    A cut is one act of pruning. Steps count batches from 0. The cut of step t is made just before batch t trains, after
    any validation at that point, and a cut at the run's `total_steps` is made before the last validation. The masks do
    not change between cuts. A run makes at most 100 million cuts.

    A schedule cannot be changed, and `replace` gives a changed copy. For a curve of your own, give its points to
    `Piecewise`, or subclass a schedule and override `sparsity_at_step` and `should_prune_at_step`. `Pruning` asks such
    a subclass about every step from `start_step` to `end_step`, a million at most. It keeps the answers as a
    `Piecewise`, which is what trains and what is saved.

    Attributes:
        start_step: The step of the first cut.
        end_step: The step of the last cut.
        final_sparsity: The share of the weights that is pruned after the last cut.
    """

    if TYPE_CHECKING:  # fields in some schedules, derived in others

        @property
        def start_step(self) -> int: ...
        @property
        def end_step(self) -> int: ...
        @property
        def final_sparsity(self) -> float: ...

    def sparsity_at_step(self, step: int) -> float:
        """Give the value of the schedule's curve at a step, whether or not that step has a cut.

        Args:
            step: A step, counted from 0.

        Returns:
            The sparsity. It is 0 before `start_step`, and `final_sparsity` from `end_step` on.

        Raises:
            TypeError: If `step` is not a whole number.
            ValueError: If `step` is negative.
        """
        step = min(whole_number("step", step), self.end_step)
        return float(self._sparsities(np.array([step], np.int64))[0])

    def should_prune_at_step(self, step: int) -> bool:
        """Say whether a cut is made just before a step's batch trains.

        Args:
            step: A step, counted from 0.

        Returns:
            True if the step has a cut.

        Raises:
            TypeError: If `step` is not a whole number.
            ValueError: If `step` is negative.
        """
        return whole_number("step", step) in self._cut_steps(self.end_step)

    def num_pruning_steps(self) -> int:
        """Count the cuts.

        Returns:
            The number of steps that have a cut, with the first and the last.
        """
        return len(self._cut_steps(self.end_step))

    def is_complete(self, step: int) -> bool:
        """Say whether the schedule is over at a step.

        Args:
            step: A step, counted from 0.

        Returns:
            True if `step` is greater than `end_step`.

        Raises:
            TypeError: If `step` is not a whole number.
            ValueError: If `step` is negative.
        """
        return whole_number("step", step) > self.end_step

    @abc.abstractmethod
    def _sparsities(self, steps: Ints) -> Doubles:
        """The sparsity at each of many steps."""

    @abc.abstractmethod
    def _cut_steps(self, last_step: int) -> Ints:
        """The steps of the cuts up to and including `last_step`, ascending."""


@dataclass(frozen=True, repr=False)
class _Window(Schedule):
    start_step: int
    end_step: int
    final_sparsity: float

    def __post_init__(self) -> None:
        self._set(
            start_step=_checked_step("start_step", self.start_step),
            end_step=_checked_step("end_step", self.end_step),
            final_sparsity=fraction("final_sparsity", self.final_sparsity),
        )
        if self.end_step <= self.start_step:
            raise ValueError(f"end_step ({self.end_step}) must be greater than start_step ({self.start_step})")


@dataclass(frozen=True, repr=False)
class _Ramp(_Window):
    _: KW_ONLY
    initial_sparsity: float = 0.0
    frequency: int = 1

    if TYPE_CHECKING:

        @property
        def power(self) -> float: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            initial_sparsity=fraction("initial_sparsity", self.initial_sparsity),
            frequency=whole_number("frequency", self.frequency, minimum=1),
        )
        if self.initial_sparsity > self.final_sparsity:
            raise ValueError(
                f"initial_sparsity ({self.initial_sparsity}) must be at most final_sparsity ({self.final_sparsity})"
            )

    def should_prune_at_step(self, step: int) -> bool:
        """Say whether a cut is made just before a step's batch trains.

        Args:
            step: A step, counted from 0.

        Returns:
            True at `start_step + k * frequency` before the end, and always at `end_step`.

        Raises:
            TypeError: If `step` is not a whole number.
            ValueError: If `step` is negative.
        """
        step = whole_number("step", step)
        return step == self.end_step or step in range(self.start_step, self.end_step, self.frequency)

    def num_pruning_steps(self) -> int:
        """Count the cuts.

        Returns:
            The number of steps that have a cut, with the first and the last.
        """
        return len(range(self.start_step, self.end_step, self.frequency)) + 1

    def _sparsities(self, steps: Ints) -> Doubles:
        initial = self.initial_sparsity
        final = self.final_sparsity
        progress = np.clip((steps - self.start_step) / (self.end_step - self.start_step), 0, 1)
        ramp = np.maximum(final + (initial - final) * (1 - progress) ** self.power, initial)
        return np.select([steps < self.start_step, steps == self.start_step], [0.0, initial], ramp)

    def _cut_steps(self, last_step: int) -> Ints:
        stride = min(self.frequency, _MAX_STEP)
        window = self.start_step, min(self.end_step, last_step + 1), stride
        _check_cut_count(len(range(*window)))
        steps = np.arange(*window, dtype=np.int64)
        return np.append(steps, self.end_step) if self.end_step <= last_step else steps


@dataclass(frozen=True, repr=False)
class Polynomial(_Ramp):
    """A schedule whose sparsity rises along a polynomial.

    The sparsity is `final + (initial - final) * (1 - p) ** power`, where `p = (step - start) / (end - start)`.

    Args:
        start_step: The step of the first cut.
        end_step: The step of the last cut. It must be greater than `start_step`.
        final_sparsity: The share of the weights that is pruned after the last cut, from 0 to 1.
        initial_sparsity: The sparsity of the first cut. It must be at most `final_sparsity`.
        frequency: The number of steps between cuts. There is always a cut at `end_step` too.
        power: The exponent, above 0. The higher it is, the more of the pruning comes early.

    Raises:
        TypeError: If an argument has the wrong type, such as a step that is not a whole number.
        ValueError: If an argument is out of its range.

    Example:
        >>> schedule = Polynomial(10, 20, 0.75, initial_sparsity=0.25, power=2)
        >>> [schedule.sparsity_at_step(step) for step in (9, 10, 15, 20, 21)]
        [0.0, 0.25, 0.625, 0.75, 0.75]
    """

    _: KW_ONLY
    power: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(power=real_number("power", self.power, above=0))


@dataclass(frozen=True, repr=False)
class Cubic(_Ramp):
    """The usual schedule, which is `Polynomial` with power 3 (Zhu and Gupta, 2017).

    It cuts fast at first, while many weights are redundant, and then more and more gently. By default the sparsity is
    `final * (1 - (1 - p) ** 3)`, where `p = (step - start) / (end - start)`.

    Args:
        start_step: The step of the first cut.
        end_step: The step of the last cut. It must be greater than `start_step`.
        final_sparsity: The share of the weights that is pruned after the last cut, from 0 to 1.
        initial_sparsity: The sparsity of the first cut. It must be at most `final_sparsity`.
        frequency: The number of steps between cuts. There is always a cut at `end_step` too.

    Attributes:
        power: Always 3.

    Raises:
        TypeError: If an argument has the wrong type, such as a step that is not a whole number.
        ValueError: If an argument is out of its range.

    Example:
        >>> schedule = Cubic(0, 100, 0.5)
        >>> [schedule.sparsity_at_step(step) for step in (0, 50, 100, 101)]
        [0.0, 0.4375, 0.5, 0.5]
        >>> schedule.num_pruning_steps(), schedule.is_complete(100), schedule.is_complete(101)
        (101, False, True)
    """

    power: ClassVar[float] = 3.0


@dataclass(frozen=True, repr=False)
class Linear(_Ramp):
    """A schedule whose sparsity rises at a constant rate. It is `Polynomial` with power 1.

    Args:
        start_step: The step of the first cut.
        end_step: The step of the last cut. It must be greater than `start_step`.
        final_sparsity: The share of the weights that is pruned after the last cut, from 0 to 1.
        initial_sparsity: The sparsity of the first cut. It must be at most `final_sparsity`.
        frequency: The number of steps between cuts. There is always a cut at `end_step` too.

    Attributes:
        power: Always 1.

    Raises:
        TypeError: If an argument has the wrong type, such as a step that is not a whole number.
        ValueError: If an argument is out of its range.

    Example:
        >>> schedule = Linear(0, 250, 0.5, frequency=100)
        >>> [schedule.sparsity_at_step(step) for step in (0, 125, 250)]
        [0.0, 0.25, 0.5]
        >>> [step for step in range(400) if schedule.should_prune_at_step(step)]
        [0, 100, 200, 250]
    """

    power: ClassVar[float] = 1.0


class _Stairs(Schedule):
    """A schedule that is a list of cuts, and level between them."""

    @abc.abstractmethod
    def _stairs(self) -> tuple[Ints, Doubles]: ...

    def _sparsities(self, steps: Ints) -> Doubles:
        cuts, sparsities = self._stairs()
        return np.append(0.0, sparsities)[np.searchsorted(cuts, steps, side="right")]

    def _cut_steps(self, last_step: int) -> Ints:
        cuts, _ = self._stairs()
        return cuts[cuts <= last_step]


@dataclass(frozen=True, repr=False)
class OneShot(_Stairs):
    """A schedule that prunes everything in a single cut.

    Args:
        step: The step of the cut. With 0, the cut comes before any training.
        final_sparsity: The share of the weights that is pruned after the cut, from 0 to 1.

    Raises:
        TypeError: If an argument has the wrong type, such as a step that is not a whole number.
        ValueError: If an argument is out of its range.

    Example:
        >>> [OneShot(5, 0.9).sparsity_at_step(step) for step in (4, 5, 6)]
        [0.0, 0.9, 0.9]
    """

    step: int
    final_sparsity: float

    def __post_init__(self) -> None:
        self._set(step=_checked_step("step", self.step), final_sparsity=fraction("final_sparsity", self.final_sparsity))

    @property
    def start_step(self) -> int:
        """The step of the only cut."""
        return self.step

    @property
    def end_step(self) -> int:
        """The step of the only cut."""
        return self.step

    def _stairs(self) -> tuple[Ints, Doubles]:
        return np.array([self.step], np.int64), np.array([self.final_sparsity])


@dataclass(frozen=True, repr=False)
class Iterative(_Window, _Stairs):
    """A schedule of evenly spaced cuts, each of which takes the same share of the weights that are left.

    After cut k of n, the sparsity is `1 - (1 - final) ** (k / n)`.

    Args:
        start_step: The step of the first cut.
        end_step: The step of the last cut. It must be greater than `start_step`.
        final_sparsity: The share of the weights that is pruned after the last cut, from 0 to 1.
        rounds: The number of cuts. It must be at least 2, and at most one for each step.

    Raises:
        TypeError: If an argument has the wrong type, such as a step that is not a whole number.
        ValueError: If an argument is out of its range.

    Example:
        >>> schedule = Iterative(10, 30, 0.875, rounds=3)
        >>> [round(schedule.sparsity_at_step(step), 6) for step in (9, 10, 19, 20, 30)]
        [0.0, 0.5, 0.5, 0.75, 0.875]
    """

    _: KW_ONLY
    rounds: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(rounds=whole_number("rounds", self.rounds, minimum=2))
        if self.rounds > (steps := self.end_step - self.start_step + 1):
            raise ValueError(f"rounds ({self.rounds}) must be at most the {steps} steps from start_step to end_step")

    def _stairs(self) -> tuple[Ints, Doubles]:
        _check_cut_count(self.rounds)
        rounds = np.arange(self.rounds, dtype=np.int64)
        gaps = self.rounds - 1
        gap, spare = divmod(self.end_step - self.start_step, gaps)
        steps = self.start_step + rounds * gap + (2 * rounds * spare + gaps) // (2 * gaps)
        sparsities = np.minimum(1 - (1 - self.final_sparsity) ** ((rounds + 1) / self.rounds), self.final_sparsity)
        sparsities[-1] = self.final_sparsity
        return steps, sparsities


@dataclass(frozen=True, repr=False)
class Piecewise(_Stairs):
    """A schedule that is given as a list of cuts.

    Args:
        points: The cuts, as `{step: sparsity}`. Each sparsity is from 0 to 1, and holds until the next cut.

    Raises:
        TypeError: If `points` is not a dict of whole numbers to numbers.
        ValueError: If `points` is empty, a value is out of its range, or the sparsity ever decreases.

    Example:
        >>> schedule = Piecewise({10: 0.5, 20: 0.9})
        >>> [schedule.sparsity_at_step(step) for step in (9, 10, 19, 20, 21)]
        [0.0, 0.5, 0.5, 0.9, 0.9]
    """

    points: Mapping[int, float]

    def __post_init__(self) -> None:
        if not isinstance(self.points, Mapping):
            raise TypeError(f"points ({self.points!r}) must be a dict of {{step: sparsity}}")
        if not self.points:
            raise ValueError("points ({}) must hold at least one step")
        points = sorted(
            (_checked_step("step", step), fraction(f"sparsity at step {step}", sparsity))
            for step, sparsity in self.points.items()
        )
        for (earlier, before), (step, sparsity) in pairwise(points):
            if sparsity < before:
                raise ValueError(
                    f"sparsity at step {step} ({sparsity}) must be at least that at step {earlier} ({before}): "
                    "a schedule never decreases, since pruned weights do not come back"
                )
        self._set(points=FrozenMapping(dict(points)))

    @property
    def start_step(self) -> int:
        """The step of the first cut."""
        return min(self.points)

    @property
    def end_step(self) -> int:
        """The step of the last cut."""
        return max(self.points)

    @property
    def final_sparsity(self) -> float:
        """The sparsity of the last cut."""
        return self.points[self.end_step]

    def _stairs(self) -> tuple[Ints, Doubles]:
        return np.array(list(self.points), np.int64), np.array(list(self.points.values()))


def cut_steps(schedule: Schedule, last_step: int) -> Ints:
    return schedule._cut_steps(last_step)  # noqa: SLF001


def sparsities_at(schedule: Schedule, steps: Ints) -> Doubles:
    return schedule._sparsities(steps)  # noqa: SLF001


def resolve_subclass(schedule: Schedule) -> Schedule:
    """The schedule itself or, for a user's subclass that changes the curve, the `Piecewise` with the same cuts.

    Runs work on whole arrays of steps, and files hold no code, so neither could follow the subclass's methods.
    """
    if not overridden(schedule):
        return schedule
    name = type(schedule).__name__
    steps = range(schedule.start_step, schedule.end_step + 1)
    if len(steps) > _MAX_SUBCLASS_STEPS:
        raise ValueError(
            f"schedule ({name}) spans {len(steps):,} steps, over the limit of {_MAX_SUBCLASS_STEPS:,} for a subclass; "
            "give its cuts to Piecewise"
        )
    try:
        cuts = filter(schedule.should_prune_at_step, steps)
        return Piecewise({step: schedule.sparsity_at_step(step) for step in cuts})
    except ValueError as error:
        raise ValueError(f"schedule ({name}): {error}") from error


def with_final_sparsity(schedule: Schedule, final_sparsity: float) -> Schedule:
    """The schedule with another final sparsity: the same steps, and its other sparsities in proportion."""

    def in_proportion(sparsity: float) -> float:
        if sparsity == schedule.final_sparsity:
            return final_sparsity
        return min(final_sparsity, round(sparsity / schedule.final_sparsity * final_sparsity, 12))

    if isinstance(schedule, Piecewise):
        return Piecewise({step: in_proportion(sparsity) for step, sparsity in schedule.points.items()})
    if initial_sparsity := getattr(schedule, "initial_sparsity", 0.0):
        return schedule.replace(final_sparsity=final_sparsity, initial_sparsity=in_proportion(initial_sparsity))
    return schedule.replace(final_sparsity=final_sparsity)


SCHEDULES = {kind.__name__: kind for kind in (Cubic, Linear, Polynomial, OneShot, Iterative, Piecewise)}
