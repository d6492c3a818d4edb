"""What the readers and writers of other tools' schedules share."""

import numbers
from collections.abc import Mapping
from typing import Any

from workbench._checks import whole_number
from workbench._pruning.schedules import Cubic, Linear, Polynomial

REQUIRED = object()
Ramp = Cubic | Linear | Polynomial


def checked_fields(what: str, given: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The fields, with defaults filled in. An unknown one is refused: a misspelt field must not pass as absent."""
    if not isinstance(given, Mapping):
        raise ValueError(f"{what} needs an object with the fields {', '.join(defaults)}; got {given!r:.60}")
    if unknown := [key for key in given if key not in defaults]:
        raise ValueError(f"{what} has no field {unknown[0]!r}; its fields are {', '.join(defaults)}")
    fields = {**defaults, **given}
    if missing := [key for key, value in fields.items() if value is REQUIRED]:
        raise ValueError(f"{what} needs {' and '.join(missing)}")
    return fields


def step_field(fields: Mapping[str, Any], key: str, *, minimum: int = 0) -> int:
    """A number of steps. 600.0 is taken too, as configs often hold the result of a ceil()."""
    value = fields[key]
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral) and float(value).is_integer():
        value = int(float(value))
    return whole_number(key, value, minimum=minimum)


def missed_last_cut(schedule: Ramp, tool: str) -> list[str]:
    """A message, if one is due, on how a tool differs that cuts only at multiples of the frequency."""
    last = schedule.end_step - (schedule.end_step - schedule.start_step) % schedule.frequency
    if last == schedule.end_step:
        return []
    reached = schedule.sparsity_at_step(last)
    final = schedule.final_sparsity
    return [
        f"{tool} makes its last cut at step {last} and ends at sparsity {reached:.4f}, {final - reached:.2g} short; "
        f"here there is also a cut at step {schedule.end_step}, which reaches {final:g}. They agree when frequency "
        f"({schedule.frequency}) divides the window ({schedule.end_step - schedule.start_step} steps)"
    ]
