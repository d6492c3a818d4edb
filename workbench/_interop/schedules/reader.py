"""Finds the schedule in another tool's config."""

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from workbench._interop.schedules import entrenar, tfmot
from workbench._interop.schedules.documents import parse_json, parse_yaml, read_config
from workbench._pruning.schedules import Schedule

_Entry = Mapping[str, Any]


def schedule_from_config(config: Mapping[str, Any] | str | os.PathLike[str]) -> Schedule:
    """Read a pruning schedule from a config of TF-MOT or entrenar.

    TF-MOT is the TensorFlow Model Optimization toolkit, and entrenar is a training library in Rust. Their schedules
    become these:

    - TF-MOT's `PolynomialDecay` becomes `Cubic`, `Linear` or `Polynomial`, by its power.
    - TF-MOT's `ConstantSparsity` becomes `OneShot`.
    - entrenar's `cubic` becomes `Cubic`.
    - entrenar's `gradual` becomes `Linear`, or `OneShot` at `start_step` if its `frequency` is 0.
    - entrenar's `one_shot` becomes `OneShot`, with the `target_sparsity` of the config around it.

    Step numbers carry over unchanged. TF-MOT counts batches from 1, so a step with the same number comes one batch
    earlier there. A `UserWarning` describes each of these other differences where it applies:

    - If `frequency` does not divide the steps from the start to the end, the other tool stops at its last multiple,
      while the schedule here also cuts on `end_step`. So `Cubic(0, 250, 0.9, frequency=100)` ends at a sparsity of
      0.8928 there.
    - TF-MOT skips a cut at step 0, which is made here.
    - A `ConstantSparsity` over several steps cuts again every `frequency` steps in TF-MOT, and only once here.
    - A `gradual` schedule with `frequency` 0 cuts to `initial_sparsity` in entrenar, and to `final_sparsity` here.
    - If entrenar's `target_sparsity` differs from its schedule's `final_sparsity`, the second is used.

    Args:
        config: A dict, the path of a JSON or YAML file, or JSON or YAML as text. YAML text must have a line break,
            because it would otherwise be taken for a path. The schedule may lie at any depth, as in the JSON of a whole
            Keras model. A file may have at most 16 MiB. YAML is read as plain values, of which there may be 100,000
            with the aliases written out.

    Returns:
        The `Schedule`.

    Raises:
        FileNotFoundError: If there is no such file.
        TypeError: If `config` is not a dict, a string or a path.
        ValueError: If the config cannot be parsed or is too large, or if it holds no schedule or several different
            ones. It is also raised if a field of the schedule is unknown, missing or out of range.

    Example:
        >>> schedule_from_config({"type": "cubic", "start_step": 100, "end_step": 600, "final_sparsity": 0.9})
        Cubic(100, 600, 0.9)
    """
    if isinstance(config, Mapping):
        document = config
    elif isinstance(config, str) and config.lstrip().startswith("{"):
        document = parse_json(config, "config")
    elif isinstance(config, str) and "\n" in config:
        document = parse_yaml(config, "config")
    elif isinstance(config, str | os.PathLike):
        document = read_config(config)
    else:
        raise TypeError(f"config must be a dict or the path of a JSON or YAML file; got {type(config).__name__}")
    found = [_read(entry, enclosing) for entry, enclosing in _entries(document)]
    if not found:
        tags = [key for key in ("class_name", "type") if isinstance(document, Mapping) and key in document]
        seen = f" (its {tags[0]} is {document[tags[0]]!r:.60})" if tags else ""
        raise ValueError(f"the config holds no pruning schedule{seen}; {_EXPECTED}")
    schedules = list(dict.fromkeys(schedule for schedule, _ in found))
    if len(schedules) > 1:
        raise ValueError(
            f"the config holds {len(schedules)} different schedules, such as {schedules[0]!r} and {schedules[1]!r}; "
            "pass the part of it that holds the one you want"
        )
    for difference in dict.fromkeys(difference for _, differences in found for difference in differences):
        warnings.warn(difference, UserWarning, stacklevel=2)
    return schedules[0]


_EXPECTED = (
    f'TF-MOT\'s have a "class_name" of {" or ".join(tfmot.CLASS_NAMES)}, '
    f'and entrenar\'s a "type" of {", ".join(entrenar.TYPES)}'
)


def _read(entry: _Entry, enclosing: _Entry) -> tuple[Schedule, list[str]]:
    if entry.get("class_name") in tfmot.CLASS_NAMES:
        return tfmot.read_tfmot(entry)
    if entry.get("type") in entrenar.TYPES:
        return entrenar.read_entrenar(entry, enclosing)
    raise ValueError(f"{entry.get('class_name', entry.get('type'))!r:.60} is not a known schedule; {_EXPECTED}")


def _entries(document: Any) -> Iterator[tuple[_Entry, _Entry]]:
    """Each pruning schedule in the document, with the object that holds it."""
    pending: list[tuple[Any, Any, _Entry]] = [(None, document, {})]
    seen = set()
    while pending:
        key, value, enclosing = pending.pop()
        if isinstance(value, Mapping) and _is_schedule(key, value, enclosing):
            yield value, enclosing
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            children = value.items() if isinstance(value, Mapping) else enumerate(value)
            holder = value if isinstance(value, Mapping) else {}
            pending += reversed([(name, child, holder) for name, child in children])


def _is_schedule(key: Any, entry: _Entry, enclosing: _Entry) -> bool:
    if "class_name" not in entry and "type" not in entry:
        return False
    if key == "pruning_schedule" or (key == "schedule" and "target_sparsity" in enclosing):
        return True
    # Keras has a learning-rate schedule that is called PolynomialDecay too.
    inner = entry.get("config")
    if isinstance(inner, Mapping) and "initial_learning_rate" in inner:
        return False
    return entry.get("class_name") in tfmot.CLASS_NAMES or entry.get("type") in entrenar.TYPES
