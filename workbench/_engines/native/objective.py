"""The loss at the end of a plan."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._engines.loss_rule import LossRule
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.tiles import Tiles
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._kernels.layers import loss
from workbench._kernels.runtime.jit import Kernel
from workbench._kernels.runtime.program import KernelCall
from workbench._ops.activations import sigmoid_head


def _is_binary(graph: Graph, targets: NDArray[Any]) -> bool:
    return targets.dtype.kind == "b" or graph.output_shape == (1,)


def head_before_loss(graph: Graph, targets: NDArray[Any]) -> Node | None:
    """The final sigmoid that is fused into the loss, if there is one."""
    return None if targets.dtype.kind == "f" else sigmoid_head(graph, _is_binary(graph, targets))


def checked_targets(targets: NDArray[Any], graph: Graph) -> NDArray[Any]:
    """The targets in the kernels' types, after checking them, since a kernel uses a label as an index."""
    output_shape = graph.output_shape
    width = math.prod(graph.output_shape)
    if targets.dtype.kind != "i":
        if math.prod(targets.shape[1:]) != width:
            raise ValueError(f"y (shape {targets.shape}) must have {width} values a sample, as the model's output has")
        return np.asarray(targets, bool if targets.dtype.kind == "b" else np.float32, order="C")
    if len(output_shape) != 1:
        raise ValueError(f"the model's output (shape {output_shape}) must be one score for each class")
    if targets.min() < 0 or targets.max() >= max(width, 2):
        raise ValueError(f"y has {targets.max() + 1} classes, and the model's last layer only {width} outputs")
    return np.asarray(targets, np.int32, order="C")


def _kernel(plan: BatchPlan, targets: NDArray[Any], rule: LossRule) -> Kernel[loss.Loss]:
    if targets.dtype.kind == "f":
        return loss.squared_error
    if plan.head or _is_binary(plan.graph, targets):
        return loss.binary_cross_entropy
    return loss.cross_entropy if rule.is_plain else loss.soft_cross_entropy


class Objective:
    """The loss kernel's call at the end of a plan. `targets` need only be of the kind that will be loaded."""

    def __init__(self, plan: BatchPlan, targets: NDArray[Any], rule: LossRule) -> None:
        loader = plan.loader
        shape = plan.graph.output_shape
        teacher_outputs = rule.teacher_outputs
        self._rule = rule
        self._batch = loader.batch
        self._trains = plan.training
        width = math.prod(shape)
        self._task_share = 1 - teacher_outputs.share if teacher_outputs else 1.0
        self.grad = Tiles(plan.buffer(shape))
        self.sums = np.zeros((loader.capacity, plan.tiles))
        """For each step and tile: the sum of the samples' losses."""
        self._picks = np.zeros(loader.capacity * loader.batch, np.int64)
        self._scales = np.full(loader.capacity, self._task_share)
        temperature = teacher_outputs.temperature if teacher_outputs else 1.0
        teacher_share = teacher_outputs.share if teacher_outputs else 0.0
        arguments = loss.Loss(
            outputs=plan.output.buffer,
            width=width,
            targets=None,
            picks=self._picks,
            batch=loader.batch,
            counts=loader.counts,
            grads=self.grad.buffer,
            sums=self.sums,
            settings=np.array([rule.smoothing, temperature, teacher_share]),
            weights=np.ones(max(shape[-1], 2), np.float32) if rule.weights is None else rule.weights,
            scales=self._scales,
            is_multilabel=targets.dtype.kind == "b",
            teacher_outputs=teacher_outputs.targets if teacher_outputs else None,
            entropies=teacher_outputs.entropies if teacher_outputs else None,
        )
        self._call = KernelCall(_kernel(plan, targets, rule), arguments, plan.tiles)
        plan.emit(self._call)

    def load(self, targets: NDArray[Any], picks: NDArray[np.int64]) -> None:
        """Set the targets, and the position in them of each sample of the coming steps."""
        self._picks[: len(picks)] = picks
        self._call.set(targets=targets)
        if self._trains and self._rule.weights is not None and self._rule.weighs_samples(targets):
            means = self._rule.weights[targets[picks]].reshape(-1, self._batch).mean(axis=1, dtype=np.float64)
            self._scales[: len(means)] = self._task_share / np.where(means > 0, means, np.inf)
