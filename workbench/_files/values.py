"""Frozen values as JSON: layers, schedules, patterns, optimizers and the rest.

The names of their classes and fields are a file format: add to them, never rename. Reading builds only this package's
own classes, whose constructors check the rest.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, get_origin

from workbench._checks import as_unicode
from workbench._pruning.criteria import MissingCriterion, function_name
from workbench._pruning.pruning import NM, Block, Pruning
from workbench._pruning.regrowth import Regrow
from workbench._pruning.schedules import Schedule
from workbench._values import Value, final_classes, overridden, saved_fields, stock_class


def to_json(value: Any) -> Any:
    """`{"type": class name, argument: ...}`, defaults included, so that a new default cannot change an old file."""
    if isinstance(value, tuple | list | Mapping):
        return [to_json(item) for item in (value.items() if isinstance(value, Mapping) else value)]
    if not isinstance(value, Value):
        return value
    kind = stock_class(value)
    if kind.__name__ not in final_classes(kind) or overridden(value):
        raise TypeError(
            f"a {type(value).__name__} cannot be saved: files hold no code, only this package's own classes"
        )
    return {"type": kind.__name__} | {it.name: to_json(getattr(value, it.name)) for it in saved_fields(value)}


def from_json(saved: Any, *bases: type[Value]) -> Any:
    """Undo `to_json`, for a value whose class is under one of `bases`."""
    kinds = {name: kind for base in bases for name, kind in final_classes(base).items()}
    if saved["type"] not in kinds:
        raise ValueError(f"type ({saved['type']!r:.60}) must be one of {', '.join(kinds)}")
    kind = kinds[saved["type"]]
    arguments = {name: _argument(item) for name, item in saved.items() if name != "type"}
    mappings = {it.name: dict(arguments[it.name]) for it in dataclasses.fields(kind) if get_origin(it.type) is Mapping}
    return kind(**arguments | mappings)


def _argument(saved: Any) -> Any:
    if isinstance(saved, list):
        return tuple(map(_argument, saved))
    if isinstance(saved, str):
        return as_unicode(saved)  # Earlier releases saved any name on a layer without parameters.
    return from_json(saved, Value) if isinstance(saved, dict) else saved


def pruning_to_json(pruning: Pruning | None) -> dict[str, Any] | None:
    """Of a user's criterion only the name is kept."""
    if pruning is None:
        return None
    criterion = pruning.criterion
    allocation = pruning.allocation
    pattern = pruning.pattern
    saved = {
        "schedule": to_json(pruning.schedule),
        "criterion": criterion if isinstance(criterion, str) else {"function": function_name(criterion)},
        "allocation": allocation if isinstance(allocation, str) else dict(allocation),
        "pattern": pattern if isinstance(pattern, str) else to_json(pattern),
        "exclude": list(pruning.exclude),
        "min_density": pruning.min_density,
    }
    later = (it.name for it in saved_fields(pruning) if it.name not in saved)
    return saved | {name: to_json(getattr(pruning, name)) for name in later}


def pruning_from_json(obj: Any) -> Pruning | None:
    """A `MissingCriterion` takes the place of a user's function."""
    if obj is None:
        return None
    try:
        criterion = obj["criterion"]
        pattern = obj["pattern"]
        return Pruning(
            from_json(obj["schedule"], Schedule),
            criterion=criterion if isinstance(criterion, str) else MissingCriterion(str(criterion["function"])),
            allocation=obj["allocation"],
            pattern=pattern if isinstance(pattern, str) else from_json(pattern, Block, NM),
            exclude=obj["exclude"],
            min_density=obj["min_density"],
            multiple_of=obj.get("multiple_of", 1),
            regrow=from_json(obj["regrow"], Regrow) if "regrow" in obj else None,
        )
    except KeyError as error:
        raise ValueError(f"the saved pruning settings lack {error}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the saved pruning settings are not valid: {error}") from None
