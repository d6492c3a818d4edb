"""The loss at the end of a plan."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.plan import Plan
from workbench._engines.native.tiles import Tiles
from workbench._graph.graph import Graph
from workbench._kernels import loss
from workbench._kernels.program import Call
from workbench._ops.activations import has_sigmoid_head, most_classes


def is_classification(targets: NDArray[Any]) -> bool:
    return targets.dtype.kind == "i"


def checked_targets(targets: NDArray[Any], graph: Graph) -> NDArray[Any]:
    """The last check before a kernel follows a label to a row."""
    output_shape, width = graph.output_shape, math.prod(graph.output_shape)
    if not is_classification(targets):
        if math.prod(targets.shape[1:]) != width:
            raise ValueError(f"y (shape {targets.shape}) must have {width} values a sample, as the model's output has")
        return np.asarray(targets, np.float32, order="C")
    if len(output_shape) != 1:
        raise ValueError(f"the model's output (shape {output_shape}) must be one score for each class")
    if targets.min() < 0 or targets.max() >= most_classes(graph):
        raise ValueError(f"y has {targets.max() + 1} classes, and the model's last layer only {width} outputs")
    return np.asarray(targets, np.int32, order="C")


class Objective:
    def __init__(self, plan: Plan) -> None:
        feed, shape = plan.feed, plan.graph.output_shape
        self.grad = Tiles(plan.buffer(shape))
        self.sums = np.zeros((feed.capacity, plan.tiles, 2))
        """For each step and tile: the sum of the samples' losses, and the number classified rightly."""
        self._picks = np.zeros(feed.capacity * feed.batch, np.int64)
        arguments = loss.Loss(
            plan.output.buffer,
            math.prod(shape),
            None,
            self._picks,
            feed.batch,
            feed.counts,
            self.grad.buffer,
            self.sums,
        )
        of_classes = loss.binary_cross_entropy if has_sigmoid_head(plan.graph) else loss.cross_entropy
        self._call = Call(of_classes if plan.classifies else loss.squared_error, arguments, plan.tiles)
        plan.emit(self._call)

    def load(self, targets: NDArray[Any], picks: NDArray[np.int64]) -> None:
        self._picks[: len(picks)] = picks
        self._call.set(targets=targets)
