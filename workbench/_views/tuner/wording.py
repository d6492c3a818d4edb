"""Short plain-text descriptions of pruning settings."""

from collections.abc import Mapping
from typing import Any

from workbench._pruning.criteria import function_name
from workbench._pruning.patterns import NM, Block
from workbench._pruning.pruning import Pruning
from workbench._views.tuner.settings import AS_GIVEN, kind_of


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


def uncontrolled(pruning: Pruning) -> list[str]:
    """The settings that no control shows."""
    parts = [f"excluding {', '.join(pruning.exclude)}"] if pruning.exclude else []
    return [*parts, f"min density {percent(pruning.min_density)}"] if pruning.min_density else parts


def describe(pruning: Pruning | None) -> str:
    """Such as "cubic to 95%, steps 100-600, every 10, wanda". Defaults are left out."""
    if pruning is None:
        return "no pruning"
    schedule: Any = pruning.schedule
    kind = kind_of(schedule)
    name = type(schedule).__name__.lower() if kind == AS_GIVEN else kind
    if kind == "polynomial":
        name = f"power {schedule.power:g}"
    origin = f" from {percent(schedule.initial_sparsity)}" if getattr(schedule, "initial_sparsity", 0) else ""
    parts = [f"{name}{origin} to {percent(schedule.final_sparsity)}"]
    start, end = schedule.start_step, schedule.end_step
    parts.append(f"step {start}" if start == end else f"steps {start}\N{EN DASH}{end}")
    if kind == "iterative":
        parts.append(f"{schedule.rounds} rounds")
    elif getattr(schedule, "frequency", 1) > 1:
        parts.append(f"every {schedule.frequency}")
    options = (pruning.criterion, pruning.allocation, pruning.pattern)
    parts += [option_name(option) for option in options if option not in ("magnitude", "global", "unstructured")]
    return ", ".join(parts + uncontrolled(pruning))
