"""Loss and accuracy on held-out samples, a piece at a time so that Stop need not wait for all of them."""

from collections.abc import Iterable, Iterator
from typing import Any

from workbench._data.part import Samples
from workbench._graph.graph import Graph
from workbench._graph.store import Params
from workbench._training.experiment_setup import Setup
from workbench._training.predicting import scored_samples

_WORK_A_PIECE = 3e9  # multiplies: under a tenth of a second
_WORK_AN_OUTPUT = 32  # storing a value costs about as much as this many multiplies
_TILE = 64


def pieces(graph: Graph, samples: Samples) -> Iterator[Samples]:
    """Sized by the model and never by a timing, which would change the last bits of the loss."""
    multiplies = sum(node.weight_count * node.weight_uses for node in graph.weighted)
    work = multiplies + _WORK_AN_OUTPUT * graph.output_count
    size = _TILE * max(2, int(_WORK_A_PIECE / work / _TILE))
    for start in range(0, len(samples), size):
        yield Samples(samples.source, samples.rows[start : start + size], samples.targets[start : start + size])


def pooled(scores: Iterable[tuple[int, float, float]]) -> tuple[float, float]:
    """The loss and accuracy of the whole, from each piece's size, loss and accuracy."""
    sizes, losses, accuracies = zip(*scores, strict=True)
    if len(sizes) == 1:
        return float(losses[0]), float(accuracies[0])
    loss = sum(size * value for size, value in zip(sizes, losses, strict=True))
    correct = sum(round(size * value, 0) for size, value in zip(sizes, accuracies, strict=True))
    return float(loss / sum(sizes)), float(correct / sum(sizes))


def score(setup: Setup, params: Params, x: Any, y: Any) -> tuple[float, float]:
    """Loss and accuracy on a user's own inputs and labels."""
    graph, samples = setup.graph, scored_samples(setup.graph, setup.data.classes, setup.data.encoder, x, y)
    return pooled((len(piece), *setup.engine.evaluate(graph, params, piece)) for piece in pieces(graph, samples))
