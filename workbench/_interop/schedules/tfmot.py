"""The schedule configs of the TensorFlow Model Optimization toolkit (TF-MOT).

Step numbers carry over unchanged. TF-MOT counts batches from 1, so it has no step 0.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from workbench._checks import fraction
from workbench._interop.schedules.fields import REQUIRED, Ramp, checked_fields, missed_last_cut, step_field
from workbench._pruning.schedules import Cubic, Linear, OneShot, Polynomial, Schedule, resolve_subclass

_FIELDS: dict[str, dict[str, Any]] = {
    "PolynomialDecay": {
        "initial_sparsity": REQUIRED,
        "final_sparsity": REQUIRED,
        "begin_step": REQUIRED,
        "end_step": REQUIRED,
        "power": 3,
        "frequency": 100,
    },
    "ConstantSparsity": {"target_sparsity": REQUIRED, "begin_step": REQUIRED, "end_step": -1, "frequency": 100},
}
CLASS_NAMES = tuple(_FIELDS)


def read_tfmot(entry: Mapping[str, Any]) -> tuple[Schedule, list[str]]:
    """The schedule, and how TF-MOT would differ from it."""
    name = entry["class_name"]
    config = entry.get("config")
    # Keras wraps what get_config() gives, and TF-MOT's schedules have wrapped that already.
    if isinstance(config, Mapping) and config.get("class_name") == name:
        config = config.get("config")
    fields = checked_fields(f"the config of TF-MOT's {name}", config, _FIELDS[name])
    begin = step_field(fields, "begin_step")
    frequency = step_field(fields, "frequency", minimum=1)
    if name == "ConstantSparsity":
        end = step_field(fields, "end_step", minimum=-1)
        if -1 < end < begin:
            raise ValueError(f"end_step ({end}) must be -1 or at least begin_step ({begin})")
        one_shot = OneShot(begin, fraction("target_sparsity", fields["target_sparsity"]))
        return one_shot, _constant_differences(one_shot, end, frequency)
    window = (begin, step_field(fields, "end_step"), fields["final_sparsity"])
    options = {"initial_sparsity": fields["initial_sparsity"], "frequency": frequency}
    schedule: Ramp = Polynomial(*window, **options, power=fields["power"])
    if schedule.power in (1, 3):
        schedule = (Cubic if schedule.power == 3 else Linear)(*window, **options)
    return schedule, _polynomial_differences(schedule)


def schedule_to_tfmot(schedule: Schedule) -> dict[str, Any]:
    """Write a schedule as a config of the TensorFlow Model Optimization toolkit (TF-MOT).

    A `UserWarning` says where TF-MOT would cut differently; `schedule_from_config` lists those cases. TF-MOT has no
    step 0, so a single cut at that step is written at step 1.

    Args:
        schedule: A `Cubic`, `Linear` or `Polynomial` schedule, or any schedule with only one cut.

    Returns:
        A dict as TF-MOT's `get_config()` gives it. Its `class_name` is `"PolynomialDecay"` or `"ConstantSparsity"`, and
        its `config` holds the arguments of that class in `tfmot.sparsity.keras`.

    Raises:
        TypeError: If `schedule` is not a `Schedule`.
        ValueError: If the final sparsity is 1, or if TF-MOT has no such schedule. It has nothing like an `Iterative` or
            a `Piecewise` schedule of several cuts.

    Example:
        >>> schedule_to_tfmot(OneShot(500, 0.9))["config"]
        {'target_sparsity': 0.9, 'begin_step': 500, 'end_step': 500, 'frequency': 1}
    """
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule ({schedule!r}) must be a Schedule, such as Cubic(100, 600, 0.9)")
    schedule = resolve_subclass(schedule)
    if schedule.final_sparsity == 1:
        raise ValueError("final_sparsity (1.0) must be less than 1 for TF-MOT")
    differences = []
    if isinstance(schedule, Ramp):
        name = "PolynomialDecay"
        differences = _polynomial_differences(schedule)
        config = {
            "initial_sparsity": schedule.initial_sparsity,
            "final_sparsity": schedule.final_sparsity,
            "power": schedule.power,
            "begin_step": schedule.start_step,
            "end_step": schedule.end_step,
            "frequency": schedule.frequency,
        }
    elif schedule.num_pruning_steps() == 1:
        name = "ConstantSparsity"
        step = max(1, schedule.start_step)
        config = {"target_sparsity": schedule.final_sparsity, "begin_step": step, "end_step": step, "frequency": 1}
        if step != schedule.start_step:
            differences = ["TF-MOT has no step 0, so the cut is written at step 1, its first batch"]
    else:
        raise ValueError(
            f"TF-MOT has no schedule like {schedule!r}: it has polynomial ones (Cubic, Linear, Polynomial) "
            "and single cuts (OneShot)"
        )
    for difference in differences:
        warnings.warn(difference, UserWarning, stacklevel=2)
    return {"class_name": name, "config": config}


def _polynomial_differences(schedule: Ramp) -> list[str]:
    if schedule.start_step == 0 and schedule.frequency > schedule.end_step:
        return [_never_cuts(schedule)]
    late = schedule.start_step == 0 and schedule.initial_sparsity > 0
    first = [_late_first_cut(schedule.initial_sparsity, schedule.frequency)] if late else []
    return first + missed_last_cut(schedule, "TF-MOT")


def _constant_differences(schedule: OneShot, end: int, frequency: int) -> list[str]:
    first = schedule.start_step or frequency
    if -1 < end < first:
        return [_never_cuts(schedule)]
    differences = [_late_first_cut(schedule.final_sparsity, first)] if first > max(1, schedule.start_step) else []
    if end == -1 or first + frequency <= end:
        until = "the end of training" if end == -1 else f"step {end}"
        differences.append(
            f"TF-MOT cuts to the same sparsity again every {frequency} steps until {until}; "
            f"here there is one cut, at step {schedule.start_step}, and its mask holds"
        )
    return differences


def _late_first_cut(sparsity: float, step: int) -> str:
    return f"TF-MOT has no step 0, so it stays dense until step {step}; here step 0 cuts to sparsity {sparsity:g}"


def _never_cuts(schedule: Schedule) -> str:
    return (
        "TF-MOT has no step 0, the only one on which it would cut, so it ends at sparsity 0; "
        f"here the schedule reaches {schedule.final_sparsity:g} at step {schedule.end_step}"
    )
