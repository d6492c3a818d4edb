"""The schedule configs of entrenar, a training library in Rust."""

import math
from collections.abc import Mapping
from typing import Any

from workbench._checks import fraction
from workbench._interop.schedules.fields import REQUIRED, checked_fields, missed_last_cut, step_field
from workbench._pruning.schedules import Cubic, Linear, OneShot, Schedule

_WINDOW = ("start_step", "end_step", "final_sparsity")
_FIELDS = {"cubic": _WINDOW, "gradual": (*_WINDOW, "initial_sparsity", "frequency"), "one_shot": ("step",)}
TYPES = tuple(_FIELDS)


def read_entrenar(entry: Mapping[str, Any], enclosing: Mapping[str, Any]) -> tuple[Schedule, list[str]]:
    """The schedule, and how entrenar would differ from it. `enclosing` is the pruning config that holds it."""
    kind = entry["type"]
    given = {key: value for key, value in entry.items() if key not in ("type", "target_sparsity")}
    fields = checked_fields(f"entrenar's {kind} schedule", given, dict.fromkeys(_FIELDS[kind], REQUIRED))
    target = entry.get("target_sparsity", enclosing.get("target_sparsity"))
    if target is not None:
        target = fraction("target_sparsity", target)
    if kind == "one_shot":
        if target is None:
            raise ValueError(
                "entrenar's one_shot schedule takes its sparsity from the config around it: "
                'pass {"target_sparsity": ..., "schedule": {"type": "one_shot", ...}}'
            )
        return OneShot(step_field(fields, "step"), target), []
    window = (step_field(fields, "start_step"), step_field(fields, "end_step"), fields["final_sparsity"])
    schedule, differences = (Cubic(*window), []) if kind == "cubic" else _gradual(window, fields)
    # entrenar keeps sparsities in 32 bits.
    if target is not None and not math.isclose(target, schedule.final_sparsity, abs_tol=1e-6):
        differences.append(
            f"the config's target_sparsity ({target:g}) is not its schedule's final_sparsity "
            f"({schedule.final_sparsity:g}); the schedule's is used"
        )
    return schedule, differences


def _gradual(window: tuple[int, int, float], fields: Mapping[str, Any]) -> tuple[Schedule, list[str]]:
    frequency = step_field(fields, "frequency")
    linear = Linear(*window, initial_sparsity=fields["initial_sparsity"], frequency=frequency or 1)
    if frequency:
        return linear, missed_last_cut(linear, "entrenar")
    difference = (
        f"with frequency 0 entrenar cuts once, at step {linear.start_step}, and ends at initial_sparsity "
        f"({linear.initial_sparsity:g}); here that one cut reaches final_sparsity ({linear.final_sparsity:g})"
    )
    same = linear.initial_sparsity == linear.final_sparsity
    return OneShot(linear.start_step, linear.final_sparsity), [] if same else [difference]
