"""Finds the layers that fused kernels suit: a convolution before a max pool, and a large Dense before a ReLU."""

from typing import NamedTuple

import numpy as np

from workbench._engines.native.geometry import geometry_of
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._ops.activations import ReLU, ReLU6
from workbench._ops.linear import Conv, Dense
from workbench._ops.merge import Multiply
from workbench._ops.norm import BatchNorm
from workbench._ops.pool import AdaptiveAvgPool, Maximizing, tables_of
from workbench._pooling.calls import WindowTable
from workbench._values import stock_class

_LARGEST_WINDOW = 32
_FEWEST_WINDOWS = 4
MOST_TERMS = 8192
"""The most terms in one sum. Equal terms all round the same way, so a float32 sum of n drifts by about n * 1e-8."""
# In a smaller matrix, transposing and listing cost more than skipping zeros saves.
_FEWEST_ROWS = 32
FEWEST_COLUMNS = 128


class FusedPool(NamedTuple):
    """The max pool, and any ReLU, that are fused into a convolution."""

    pool: Node
    relu: Node | None
    followers: list[Node]
    """The pool and the ReLU, in running order."""
    windows: WindowTable


def only_reader(graph: Graph, node: Node) -> Node | None:
    readers = graph.readers[node.name]
    return readers[0] if len(readers) == 1 and node is not graph.output else None


def fused_pool_after(graph: Graph, node: Node) -> FusedPool | None:
    """The max pool without overlaps that alone reads a convolution, if any. A ReLU may come before or after it."""
    if not isinstance(node.op, Conv) or node.weight_count // node.output_shape[-1] > MOST_TERMS:
        return None
    first = only_reader(graph, node)
    if first is None:
        return None
    second = only_reader(graph, first)
    relu = None
    pool = first
    followers = [first]
    if second is not None and isinstance(first.op, ReLU):
        relu = first
        pool = second
        followers.append(second)
    elif second is not None and isinstance(second.op, ReLU):
        relu = second
        followers.append(second)
    if not isinstance(pool.op, Maximizing):
        return None
    starts, members, _ = windows = tables_of(pool.op, pool.input_shape).windows
    if pool.positions < _FEWEST_WINDOWS or np.diff(starts).max() > _LARGEST_WINDOW or np.bincount(members).max() > 1:
        return None
    return FusedPool(pool, relu, followers, windows)


def is_large_dense_before_relu(graph: Graph, node: Node) -> bool:
    """Whether a node is a large Dense layer whose gradient comes through a ReLU."""
    if not isinstance(node.op, Dense) or (reader := only_reader(graph, node)) is None or node.positions != 1:
        return False
    is_large = node.output_shape[-1] >= _FEWEST_ROWS and node.input_shape[-1] >= FEWEST_COLUMNS
    return is_large and stock_class(reader.op) in (ReLU, ReLU6)


def arithmetic_of(graph: Graph, weights_alive: int) -> int:
    """A number that changes when training that graph, with as few weights as that, comes to round differently."""
    is_convolutional = any(node.positions > 1 or geometry_of(node).groups > 1 for node in graph.weighted)
    sums_over_sites = any(isinstance(node.op, BatchNorm | AdaptiveAvgPool | Multiply) for node in graph.nodes)
    if is_convolutional or sums_over_sites or weights_alive < sum(node.weight_count for node in graph.weighted):
        return 4
    return 3 if any(is_large_dense_before_relu(graph, node) for node in graph.weighted) else 1
