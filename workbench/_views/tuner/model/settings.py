"""Where the Tuner's controls stand, the Pruning that this means, and that Pruning in a few words."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from workbench._pruning.criteria import function_name
from workbench._pruning.pruning import NM, Block, Pruning
from workbench._pruning.regrowth import REGROW_METHODS, Regrow
from workbench._pruning.schedules import Cubic, Iterative, Linear, OneShot, Polynomial, Schedule

_WINDOW = ("start_step", "end_step", "final_sparsity")
_RAMP = (*_WINDOW, "initial_sparsity", "frequency")
# Each kind of schedule that the controls can express, with its class and the controls that apply to it.
KINDS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "cubic": (Cubic, _RAMP),
    "linear": (Linear, _RAMP),
    "polynomial": (Polynomial, (*_RAMP, "power")),
    "one-shot": (OneShot, ("start_step", "final_sparsity")),
    "iterative": (Iterative, (*_WINDOW, "rounds")),
}
AS_GIVEN = "as given"
NO_REGROWTH = "off"
FIRST_CONTROLS = ("schedule", "final_sparsity", "start_step", "end_step", "rounds", "power")
FOLDED_CONTROLS = (
    *("frequency", "initial_sparsity", "criterion", "allocation", "pattern"),
    *("regrow", "regrow_every", "regrow_share"),
)
CONTROLS = (*FIRST_CONTROLS, *FOLDED_CONTROLS)

# Coarse where schedules hardly differ, and in tenths of a percent where they do.
SPARSITY_STOPS = [n / 1000 for n in (*range(0, 500, 50), *range(500, 900, 10), *range(900, 1000))]


def nearest_stop(sparsity: float) -> int:
    """The index of the closest of SPARSITY_STOPS."""
    return min(range(len(SPARSITY_STOPS)), key=lambda index: abs(SPARSITY_STOPS[index] - sparsity))


def kind_of(schedule: Schedule) -> str:
    return next((kind for kind, (cls, _) in KINDS.items() if type(schedule) is cls), AS_GIVEN)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The positions of the controls. Hidden controls keep their values, so that switching back loses nothing."""

    schedule: str
    start_step: int
    end_step: int
    final_sparsity: float = 0.9
    initial_sparsity: float = 0.0
    frequency: int = 10
    power: float = 3.0
    rounds: int = 5
    criterion: Any = "magnitude"
    allocation: Any = "global"
    pattern: Any = "unstructured"
    regrow: Any = NO_REGROWTH
    regrow_every: int = Regrow().every
    regrow_share: float = Regrow().share
    # These have no control, and are carried along.
    regrow_until_step: int | None = None
    given_schedule: Schedule | None = None
    exclude: Any = ()
    min_density: float = 0.0
    multiple_of: int = 1

    @classmethod
    def suggested(cls, total_steps: int) -> Self:
        start = total_steps // 10
        end = max(start + 1, total_steps * 6 // 10)
        every = max(1, min(Regrow().every, total_steps // 20))
        return cls("cubic", start, end, frequency=10 if end - start >= 100 else 1, regrow_every=every)

    def matching(self, pruning: Pruning) -> Self:
        """These settings, changed as little as will make them mean `pruning`."""
        schedule = pruning.schedule
        kind = kind_of(pruning.schedule)
        changes = {name: getattr(pruning, name) for name in _PRUNING_OPTIONS}
        if pruning.pattern != "channel":
            del changes["multiple_of"]
        changes["regrow"] = pruning.regrow.by if pruning.regrow else NO_REGROWTH
        if pruning.regrow:
            changes |= {f"regrow_{name}": getattr(pruning.regrow, name) for name in _REGROW_OPTIONS}
        if kind == AS_GIVEN:
            changes["given_schedule"] = schedule
        else:
            changes |= {name: getattr(schedule, name) for name in KINDS[kind][1]}
        return self.with_changes(schedule=kind, **changes)

    def with_changes(self, **changes: Any) -> Self:
        """These settings with some changed. An end of the window that passes the other pushes it along."""
        new = dataclasses.replace(self, **changes)
        if new.start_step < new.end_step:
            return new
        if "end_step" in changes:
            return dataclasses.replace(new, start_step=new.end_step - 1)
        return dataclasses.replace(new, end_step=new.start_step + 1)

    @property
    def applicable(self) -> tuple[str, ...]:
        """The names of the controls that have an effect now."""
        parameters = () if self.schedule == AS_GIVEN else KINDS[self.schedule][1]
        allocation = () if isinstance(self.pattern, NM) else ("allocation",)  # N:M gives every layer one density.
        regrowth = ("regrow",) if self.regrow == NO_REGROWTH else ("regrow", "regrow_every", "regrow_share")
        return (
            "schedule",
            *parameters,
            "criterion",
            *allocation,
            "pattern",
            *regrowth * (self.pattern == "unstructured"),
        )

    @property
    def has_unusual_options(self) -> bool:
        """Whether a folded control, other than the frequency, is not at its default."""
        names = ("initial_sparsity", "criterion", "allocation", "pattern", "regrow")
        return any(getattr(self, name) != getattr(Settings, name) for name in names if name in self.applicable)

    def pruning(self) -> Pruning:
        """The Pruning that these settings mean. Raises ValueError for a combination that has no meaning."""
        options = {name: getattr(self, name) for name in _PRUNING_OPTIONS}
        if "allocation" not in self.applicable and self.allocation != "uniform":
            del options["allocation"]
        if self.pattern != "channel":
            del options["multiple_of"]
        if "regrow_every" in self.applicable:
            numbers = {name: getattr(self, f"regrow_{name}") for name in _REGROW_OPTIONS}
            options["regrow"] = Regrow(**numbers, by=self.regrow)
        return Pruning(self._schedule(), **options)

    def _schedule(self) -> Schedule:
        if self.schedule == AS_GIVEN:
            assert self.given_schedule is not None
            return self.given_schedule
        cls, names = KINDS[self.schedule]
        if cls is OneShot:
            return OneShot(self.start_step, self.final_sparsity)
        possible = dataclasses.replace(
            self,
            initial_sparsity=min(self.initial_sparsity, self.final_sparsity),
            rounds=min(self.rounds, self.end_step - self.start_step + 1),
        )
        schedule: Schedule = cls(**{name: getattr(possible, name) for name in names})
        return schedule


_PRUNING_OPTIONS = ("criterion", "allocation", "pattern", "exclude", "min_density", "multiple_of")
_REGROW_OPTIONS = ("every", "share", "until_step")


def percent(fraction: float) -> str:
    return f"{round(100 * fraction, 2):g}%"


def option_name(option: Any) -> str:
    """A criterion, allocation or pattern, as a menu shows it."""
    if isinstance(option, NM):
        return f"{option.keep}:{option.of}"
    if isinstance(option, Block):
        return f"{option.rows}x{option.cols} blocks"
    if isinstance(option, Mapping):
        return ", ".join(f"{name}: {density:g}" for name, density in option.items())
    if callable(option):
        return f"{function_name(option)}()"
    return str(option)


def hidden_settings(pruning: Pruning) -> list[str]:
    """The settings that no control shows."""
    parts = [f"excluding {', '.join(pruning.exclude)}"] if pruning.exclude else []
    parts += [f"multiples of {pruning.multiple_of}"] if pruning.multiple_of > 1 else []
    parts += (
        [f"regrowth until step {pruning.regrow.until_step}"] if pruning.regrow and pruning.regrow.until_step else []
    )
    return [*parts, f"min density {percent(pruning.min_density)}"] if pruning.min_density else parts


def describe(pruning: Pruning | None) -> str:
    """A pruning in a few words, such as "cubic to 95%, steps 100-600, every 10, wanda". Defaults are left out."""
    if pruning is None:
        return "no pruning"
    schedule: Any = pruning.schedule
    kind = kind_of(schedule)
    name = type(schedule).__name__.lower() if kind == AS_GIVEN else kind
    if kind == "polynomial":
        name = f"power {schedule.power:g}"
    origin = f" from {percent(schedule.initial_sparsity)}" if getattr(schedule, "initial_sparsity", 0) else ""
    parts = [f"{name}{origin} to {percent(schedule.final_sparsity)}"]
    start = schedule.start_step
    end = schedule.end_step
    parts.append(f"step {start}" if start == end else f"steps {start}\N{EN DASH}{end}")
    if kind == "iterative":
        parts.append(f"{schedule.rounds} rounds")
    elif getattr(schedule, "frequency", 1) > 1:
        parts.append(f"every {schedule.frequency}")
    options = (pruning.criterion, pruning.allocation, pruning.pattern)
    parts += [option_name(option) for option in options if option not in ("magnitude", "global", "unstructured")]
    if regrow := pruning.regrow:
        parts.append(f"regrows {percent(regrow.share)} {REGROW_METHODS[regrow.by]} every {regrow.every}")
    return ", ".join(parts + hidden_settings(pruning))
