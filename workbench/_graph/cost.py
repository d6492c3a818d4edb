"""What a network costs: weights, multiplies, bytes and time."""

import statistics
import time
from collections.abc import Callable

import numpy as np

from workbench._extras import pd
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Params

_MIN_TIMINGS = 3
_MAX_TIMINGS = 50
_TIMING_SECONDS = 0.1


def alive_count(node: Node, params: Params) -> int:
    return int(np.count_nonzero(params[node.name][Buffer.MASK])) if node.weight_count else 0


def live_multiplies(graph: Graph, params: Params) -> int:
    """The multiplies for one sample: each live weight once at every output position."""
    return sum(alive_count(node, params) * node.weight_uses for node in graph.weighted)


def summary_table(graph: Graph, params: Params) -> "pd.DataFrame":
    rows = {}
    for node in graph.nodes:
        weights = node.weight_count
        alive = alive_count(node, params)
        sparsity = (weights - alive) / weights if weights else 0.0
        rows[node.name] = (node.output_shape, weights, alive, sparsity, alive * node.weight_uses)
    columns = ["output_shape", "weights", "alive", "sparsity", "multiplies"]
    return pd.DataFrame(list(rows.values()), index=pd.Index(list(rows), name="layer"), columns=columns)


def median_seconds(work: Callable[[], object]) -> float:
    """The median time of `work`, without its first call, which may compile kernels and pack weights."""
    work()
    timings: list[float] = []
    while len(timings) < _MIN_TIMINGS or (len(timings) < _MAX_TIMINGS and sum(timings) < _TIMING_SECONDS):
        start = time.perf_counter()
        work()
        timings.append(time.perf_counter() - start)
    return statistics.median(timings)
