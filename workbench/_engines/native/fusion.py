"""Finds the layers that fused kernels suit: a convolution before a max pool, and a large Dense before a ReLU."""

import math
from typing import NamedTuple

import numpy as np

from workbench._engines.native.geometry import geometry_of
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._ops.activations import ReLU, ReLU6
from workbench._ops.linear import Conv, Dense
from workbench._ops.pool import Maximizing, tables_of
from workbench._pooling.calls import WindowTable
from workbench._values import stock_class

_LARGEST_WINDOW = 32
_FEWEST_WINDOWS = 4
MOST_TERMS = 8192
"""The most terms in one sum. Equal terms all round the same way, so a float32 sum of n drifts by about n * 1e-8."""
# In a smaller matrix, transposing and compressing cost more than skipping zeros saves.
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


def suits_relu_backward(node: Node) -> bool:
    geometry = geometry_of(node)
    return stock_class(node.inputs[0].op) in (ReLU, ReLU6) and geometry.groups == 1 and geometry.output_positions > 1


def suits_relu_forward(node: Node) -> bool:
    geometry = geometry_of(node)
    return (
        suits_relu_backward(node)
        and geometry.is_pointwise
        and 48 <= geometry.channels <= 128
        and geometry.rows % 4 == 0
    )


def winograd_cost(node: Node, *, backward: bool) -> float:
    """The estimated time of Winograd's method, relative to that of the dense products."""
    is_plain = isinstance(node.op, Conv) and node.groups == 1
    if not is_plain or [(axis.kernel, axis.stride, axis.dilation) for axis in node.axes] != [(3, 1, 1)] * 2:
        return math.inf
    return 0.4


def arithmetic_of(graph: Graph, weights_alive: int) -> int:
    """A number that changes when training that graph, with as few weights as that, comes to round differently."""
    has_shortcuts = any(
        is_large_dense_before_relu(graph, node) or fused_pool_after(graph, node) for node in graph.weighted
    )
    is_grouped = any(geometry_of(node).groups > 1 for node in graph.weighted)
    is_pruned = weights_alive < sum(node.weight_count for node in graph.weighted)
    return 3 if has_shortcuts or is_grouped or is_pruned else 1
