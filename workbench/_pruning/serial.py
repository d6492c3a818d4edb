"""`Pruning` as JSON, for saved runs. These keys are a file format: add to them, never rename."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from workbench._pruning.patterns import NM, Block
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import SCHEDULES, Piecewise, Schedule
from workbench._values import stock_class

_PATTERNS: dict[str, type[Block | NM]] = {"Block": Block, "NM": NM}

CHANNEL_RULE = 2
"""Numbers the ways in which releases have chosen channels. A file that does not say was pruned by the first."""


@dataclasses.dataclass(frozen=True)
class MissingCriterion:
    """Holds the place of a user's function in a loaded run, which can then be read but not pruned further."""

    name: str

    def __call__(self, layer: object) -> Any:
        raise ValueError(f"the function {self.name} is not stored with a run; give it to load_run as criterion=")

    def __repr__(self) -> str:
        return self.name


def _value_to_json(value: Schedule | Block | NM) -> dict[str, Any]:
    if isinstance(value, Piecewise):
        return {"type": "Piecewise", "points": [list(point) for point in value.points.items()]}
    kind = stock_class(value)
    return {"type": kind.__name__} | {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}


def _value_from_json(obj: Any, kinds: Mapping[str, Callable[..., Any]]) -> Any:
    arguments = dict(obj)
    kind = arguments.pop("type")
    if kind not in kinds:
        raise ValueError(f"type ({kind!r}) must be one of {', '.join(kinds)}")
    if kind == "Piecewise":
        arguments["points"] = dict(arguments["points"])
    return kinds[kind](**arguments)


def _function_name(function: object) -> str:
    if isinstance(function, MissingCriterion):
        return function.name
    return str(getattr(function, "__name__", type(function).__name__))


def pruning_to_json(pruning: Pruning | None) -> dict[str, Any] | None:
    """Of a user's criterion only the name is kept."""
    if pruning is None:
        return None
    criterion, allocation, pattern = pruning.criterion, pruning.allocation, pruning.pattern
    return {
        "schedule": _value_to_json(pruning.schedule),
        "criterion": criterion if isinstance(criterion, str) else {"function": _function_name(criterion)},
        "allocation": allocation if isinstance(allocation, str) else dict(allocation),
        "pattern": pattern if isinstance(pattern, str) else _value_to_json(pattern),
        "exclude": list(pruning.exclude),
        "min_density": pruning.min_density,
    } | ({"channel_rule": CHANNEL_RULE} if pattern == "channel" else {})


def pruning_from_json(obj: Any, criterion: Callable[..., Any] | None = None) -> Pruning | None:
    """`criterion` is the user's function, if one was used; without it a `MissingCriterion` takes its place."""
    pruning = None if obj is None else _parsed(obj)
    if criterion is None:
        return pruning
    if not callable(criterion):
        raise TypeError(f"criterion ({criterion!r}) must be the function that the run was pruned with")
    if pruning is None or not isinstance(pruning.criterion, MissingCriterion):
        raise ValueError(f"criterion ({criterion!r}) must be left out: the run was not pruned with a user's function")
    return pruning.replace(criterion=criterion)


def _parsed(obj: Any) -> Pruning:
    try:
        criterion, pattern = obj["criterion"], obj["pattern"]
        return Pruning(
            _value_from_json(obj["schedule"], SCHEDULES),
            criterion=criterion if isinstance(criterion, str) else MissingCriterion(str(criterion["function"])),
            allocation=obj["allocation"],
            pattern=pattern if isinstance(pattern, str) else _value_from_json(pattern, _PATTERNS),
            exclude=obj["exclude"],
            min_density=obj["min_density"],
        )
    except KeyError as error:
        raise ValueError(f"the saved pruning settings lack {error}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the saved pruning settings are not valid: {error}") from None
