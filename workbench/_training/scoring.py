"""Loss and accuracy on held-out samples, a piece at a time so that Stop need not wait for all of them."""

from collections.abc import Iterable, Iterator

from workbench._data.part import Samples
from workbench._graph.graph import Graph

_WORK_A_PIECE = 3e9  # multiplies: under a tenth of a second
_WORK_AN_OUTPUT = 32  # storing a value costs about as much as this many multiplies
_TILE = 64


def piece_size(graph: Graph) -> int:
    multiplies = sum(node.weight_count * node.weight_uses for node in graph.weighted)
    work = multiplies + _WORK_AN_OUTPUT * graph.output_count
    return _TILE * max(2, int(_WORK_A_PIECE / work / _TILE))


def pieces(samples: Samples, size: int) -> Iterator[Samples]:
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
