"""Splits held-out samples into pieces, so that Stop need not wait for all of them to be evaluated."""

from collections.abc import Iterator, Sequence

import numpy as np

from workbench._data.part import Samples
from workbench._engines.loss_rule import LossRule
from workbench._engines.protocol import Evaluation
from workbench._graph.graph import Graph

_WORK_PER_PIECE = 3e9  # multiplies: under a tenth of a second
_WORK_PER_OUTPUT = 32  # storing a value costs about as much as this many multiplies
_TILE = 64


def piece_size(graph: Graph) -> int:
    """How many samples of a graph to evaluate at once: a whole number of tiles."""
    multiplies = sum(node.weight_count * node.weight_uses for node in graph.weighted)
    work = multiplies + _WORK_PER_OUTPUT * graph.output_count
    return _TILE * max(2, int(_WORK_PER_PIECE / work / _TILE))


def pieces(samples: Samples, size: int) -> Iterator[Samples]:
    for start in range(0, len(samples), size):
        yield Samples(samples.source, samples.rows[start : start + size], samples.targets[start : start + size])


def combined(evaluations: Sequence[tuple[Samples, Evaluation]], rule: LossRule) -> Evaluation:
    """The evaluation of all the samples, from that of each piece."""
    weights = [rule.total_weight(piece.targets) for piece, _ in evaluations]
    results = [result for _, result in evaluations]
    if len(results) == 1:
        return results[0]
    outputs = [result.outputs for result in results if result.outputs is not None]
    loss = sum(weight * result.loss for weight, result in zip(weights, results, strict=True)) / (sum(weights) or 1)
    return Evaluation(loss, np.concatenate(outputs) if outputs else None)
