"""Where a graph lets the engine skip work: the layers whose gradients are mostly zeros."""

from typing import NamedTuple

import numpy as np

from workbench._engines.native.wiring import wiring_of
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._ops.activations import ReLU, ReLU6
from workbench._ops.linear import Conv, Dense
from workbench._ops.pool import Maximizing, tables_of
from workbench._pooling.calls import Links
from workbench._values import stock_class

_LARGEST_WINDOW = 32
_FEWEST_WINDOWS = 4
MOST_TERMS = 8192
"""Equal terms all round the same way, so a float32 sum of n of them drifts by about n * 1e-8."""
_FEWEST_ROWS, FEWEST_COLUMNS = 32, 128
"""Below these, listing and turning cost more than they save."""


class Pooled(NamedTuple):
    pool: Node
    relu: Node | None
    followers: list[Node]
    """Both, in running order."""
    windows: Links


def _only_reader(graph: Graph, node: Node) -> Node | None:
    readers = graph.readers[node.name]
    return readers[0] if len(readers) == 1 and node is not graph.output else None


def pooled_after(graph: Graph, node: Node) -> Pooled | None:
    """A max pool without overlaps that alone reads a convolution. A ReLU gives the same before it as after it."""
    if not isinstance(node.op, Conv) or node.weight_count // node.output_shape[-1] > MOST_TERMS:
        return None
    first = _only_reader(graph, node)
    following = [it for it in (first, first and _only_reader(graph, first)) if it is not None]
    kinds = ["pool" if isinstance(it.op, Maximizing) else "relu" if isinstance(it.op, ReLU) else "" for it in following]
    followers = following if sorted(kinds) == ["pool", "relu"] else following[:1] if kinds[:1] == ["pool"] else []
    if not followers:
        return None
    pool = followers[kinds.index("pool")]
    assert isinstance(pool.op, Maximizing)
    starts, members, _ = windows = tables_of(pool.op, pool.input_shape).windows
    if pool.positions < _FEWEST_WINDOWS or np.diff(starts).max() > _LARGEST_WINDOW or np.bincount(members).max() > 1:
        return None
    return Pooled(pool, followers[kinds.index("relu")] if len(followers) == 2 else None, followers, windows)


def is_gated(graph: Graph, node: Node) -> bool:
    """Whether it is a large Dense layer whose gradient comes through a ReLU."""
    if not isinstance(node.op, Dense) or (reader := _only_reader(graph, node)) is None or node.positions != 1:
        return False
    is_large = node.output_shape[-1] >= _FEWEST_ROWS and node.input_shape[-1] >= FEWEST_COLUMNS
    return is_large and stock_class(reader.op) in (ReLU, ReLU6)


def arithmetic_of(graph: Graph, weights_alive: int) -> int:
    """A number that changes when training that graph, with as few weights as that, comes to round differently."""
    has_shortcuts = any(is_gated(graph, node) or pooled_after(graph, node) for node in graph.weighted)
    is_grouped = any(wiring_of(node).groups > 1 for node in graph.weighted)
    is_pruned = weights_alive < sum(node.weight_count for node in graph.weighted)
    return 3 if has_shortcuts or is_grouped or is_pruned else 1
