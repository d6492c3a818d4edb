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
    """The schedule in a TF-MOT or entrenar config: a dict, or JSON or YAML as a file or as text.

    The schedule may lie at any depth, as in the JSON of a whole Keras model. Warns where the other tool would cut at
    other steps or end at another sparsity.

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
