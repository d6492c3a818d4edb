"""From a model's outputs to probabilities, labels and an accuracy, whichever engine gave them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._data.task_spec import TaskSpec
from workbench._engines.torch.module_info import Head
from workbench._forking import cached_property
from workbench._graph.graph import Graph
from workbench._graph.shapes import Shape
from workbench._graph.store import Doubles
from workbench._ops.activations import sigmoid_head
from workbench._ops.probabilities import gives_probabilities

_MIN_PROBABILITY = 1e-30
_MIN_COMPLEMENT = 2.0**-24  # A float32 probability that is nearer to 1 is 1.


class OutputHead(NamedTuple):
    """The shape of a model's output, and whether that holds logits or probabilities, in inference mode."""

    shape: Shape
    head: Head


def head_of(graph: Graph, spec: TaskSpec) -> Head:
    """Whether the graph's outputs, for that task, are logits or a sigmoid's probabilities."""
    if spec.classes is None:
        return "logits"
    is_binary = spec.is_binary(graph.output_shape[-1])
    return "sigmoid" if sigmoid_head(graph, is_binary) or (is_binary and gives_probabilities(graph)) else "logits"


def is_binary(spec: TaskSpec, width: int, head: Head) -> bool:
    """Whether a classifier's outputs are independent logits, and not the inputs of a softmax."""
    return spec.is_binary(width) or head == "sigmoid"


@dataclass(frozen=True, eq=False)
class Predictions:
    """A model's outputs on some samples, and what they mean for its task.

    `outputs` are as `predict` gives them: logits or what `head` makes of those, or values in the user's units.
    """

    spec: TaskSpec
    outputs: NDArray[Any]
    head: Head

    @property
    def _classes(self) -> NDArray[Any]:
        assert self.spec.classes is not None
        return self.spec.classes

    @property
    def _is_binary(self) -> bool:
        return is_binary(self.spec, self.outputs.shape[-1], self.head)

    @cached_property
    def logits(self) -> Doubles:
        outputs = self.outputs.astype(np.float64)
        if self.head == "logits":
            return outputs
        logs = np.log(np.maximum(outputs, _MIN_PROBABILITY))
        return np.asarray(logs - np.log(np.maximum(1 - outputs, _MIN_COMPLEMENT)) if self.head == "sigmoid" else logs)

    @cached_property
    def probabilities(self) -> Doubles:
        """The probability of each class or label. A model may have more outputs than classes, or one for two."""
        logs = self.logits[:, : len(self._classes)]
        if self.spec.is_binary(self.outputs.shape[-1]):
            signed = logs if self.spec.is_multilabel else np.hstack([-logs, logs])
            return np.asarray(np.exp(-np.logaddexp(0, -signed)))
        logs = -np.logaddexp(0, -logs) if self._is_binary else logs
        weights = np.exp(logs - logs.max(axis=1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def _predicted(self, columns: int | None) -> NDArray[Any]:
        """The predictions, choosing among the first `columns` outputs or, with None, among all."""
        if not self.spec.is_binary(self.outputs.shape[-1]):
            return np.asarray(self.outputs[:, :columns].argmax(axis=1))
        is_predicted = self.outputs > (0.5 if self.head == "sigmoid" else 0)
        return is_predicted if self.spec.is_multilabel else is_predicted[:, 0].astype(np.intp)

    @cached_property
    def predicted(self) -> NDArray[Any]:
        """The predictions in the form of the targets: indices of classes, or a boolean for each label."""
        return self._predicted(len(self._classes))

    @property
    def labels(self) -> NDArray[Any]:
        return self.predicted.astype(np.int64) if self.spec.is_multilabel else self._classes[self.predicted]

    def accuracy(self, targets: NDArray[Any]) -> float:
        """The share of right predictions, or NaN for a regression. An output beyond the classes is never right."""
        if self.spec.classes is None:
            return np.nan
        return np.count_nonzero(self._predicted(None) == targets) / targets.size

    def loss(self, targets: NDArray[Any], weights: NDArray[Any] | None = None) -> float:
        """The mean squared error or the cross-entropy. The class `weights` are as a `LossRule` holds them."""
        if self.spec.classes is None:
            values = self.spec.scaling.standardised(self.outputs) if self.spec.scaling else self.logits
            return float(np.mean((values - targets) ** 2))
        logits = self.logits
        width = self.outputs.shape[1]
        if not self._is_binary:
            losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(targets)), targets]
        else:
            output_classes = np.array([1]) if width == 1 else np.arange(width)  # A lone output is the second class's.
            is_positive = targets if self.spec.is_multilabel else output_classes == targets[:, None]
            binary_losses = np.logaddexp(0, np.where(is_positive, -logits, logits))
            if self.spec.is_multilabel:
                return float(
                    np.mean(
                        binary_losses if weights is None else binary_losses * np.where(is_positive, weights[:width], 1)
                    )
                )
            losses = binary_losses.mean(axis=1)
        return float(np.average(losses, weights=None if weights is None else weights[targets]))
