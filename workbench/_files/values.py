"""A model's layers as JSON. Reading looks classes up in a fixed table, and their constructors check the rest."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from workbench._checks import as_unicode
from workbench._graph.graph import Graph
from workbench._ops.activations import LeakyReLU, ReLU, Sigmoid, Tanh
from workbench._ops.containers import Residual, Sequential, lay_out
from workbench._ops.dropout import Dropout
from workbench._ops.linear import Conv, Dense
from workbench._ops.norm import BatchNorm
from workbench._ops.pool import AdaptiveAvgPool, AvgPool, MaxPool
from workbench._ops.reshape import Flatten
from workbench._values import Value, overridden, stock_class

_LAYERS = {
    kind.__name__: kind
    for kind in (
        *(Sequential, Residual, Dense, Conv, BatchNorm, Dropout, Flatten),
        *(ReLU, LeakyReLU, Sigmoid, Tanh, MaxPool, AvgPool, AdaptiveAvgPool),
    )
}


def value_to_json(value: Any, kinds: Mapping[str, type]) -> Any:
    """`{"type": class name, argument: ...}` with every argument, so that a new default cannot change an old file."""
    if isinstance(value, tuple | list):
        return [value_to_json(item, kinds) for item in value]
    if not isinstance(value, Value):
        return value
    kind = stock_class(value)
    if kinds.get(kind.__name__) is not kind or overridden(value):
        raise TypeError(f"a {type(value).__name__} cannot be saved: files hold only {', '.join(kinds)}")
    arguments = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind) if field.init}
    return {"type": kind.__name__} | {key: value_to_json(item, kinds) for key, item in arguments.items()}


def value_from_json(saved: Any, kinds: Mapping[str, type]) -> Any:
    if isinstance(saved, list):
        return tuple(value_from_json(item, kinds) for item in saved)
    if isinstance(saved, str):
        return as_unicode(saved)  # Earlier releases saved any name on a layer without parameters.
    if not isinstance(saved, dict):
        return saved
    if saved["type"] not in kinds:
        raise ValueError(f"type ({saved['type']!r:.60}) must be one of {', '.join(kinds)}")
    return kinds[saved["type"]](**{key: value_from_json(item, kinds) for key, item in saved.items() if key != "type"})


def graph_to_json(graph: Graph) -> dict[str, Any]:
    return {"model": value_to_json(graph.source, _LAYERS), "input_shape": list(graph.input_shape)}


def graph_from_json(saved: Any) -> Graph:
    model = value_from_json(saved["model"], _LAYERS)
    if not isinstance(model, Sequential):
        raise TypeError(f"its model ({model!r:.60}) must be a Sequential")
    return lay_out(model, tuple(saved["input_shape"]))
