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

_LEAST_CHANCE = 1e-30
_LEAST_DOUBT = 2.0**-24  # A float32 probability that is nearer to 1 is 1.


class OutputHead(NamedTuple):
    """How a model ends, in inference mode."""

    shape: Shape
    head: Head


def head_of(graph: Graph, spec: TaskSpec) -> Head:
    if spec.classes is None:
        return "logits"
    is_binary = spec.is_binary(graph.output_shape[-1])
    return "sigmoid" if sigmoid_head(graph, is_binary) or (is_binary and gives_probabilities(graph)) else "logits"


def is_binary(spec: TaskSpec, width: int, head: Head) -> bool:
    """Whether a classifier's outputs are each judged alone, and not by a softmax."""
    return spec.is_binary(width) or head == "sigmoid"


@dataclass(frozen=True, eq=False)
class Predictions:
    """`outputs` are as `predict` gives them: logits or what `head` makes of those, or values in the user's units."""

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
        logs = np.log(np.maximum(outputs, _LEAST_CHANCE))
        return np.asarray(logs - np.log(np.maximum(1 - outputs, _LEAST_DOUBT)) if self.head == "sigmoid" else logs)

    @cached_property
    def chances(self) -> Doubles:
        """A column for each class or label. A model may have more outputs than classes, or one for two."""
        logs = self.logits[:, : len(self._classes)]
        if self.spec.is_binary(self.outputs.shape[-1]):
            signed = logs if self.spec.is_multilabel else np.hstack([-logs, logs])
            return np.asarray(np.exp(-np.logaddexp(0, -signed)))
        logs = -np.logaddexp(0, -logs) if self._is_binary else logs
        weights = np.exp(logs - logs.max(axis=1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def _guesses(self, among: int | None) -> NDArray[Any]:
        if not self.spec.is_binary(self.outputs.shape[-1]):
            return np.asarray(self.outputs[:, :among].argmax(axis=1))
        marks = self.outputs > (0.5 if self.head == "sigmoid" else 0)
        return marks if self.spec.is_multilabel else marks[:, 0].astype(np.intp)

    @cached_property
    def guesses(self) -> NDArray[Any]:
        """In the form of the targets: positions among the classes, or a mark for each label."""
        return self._guesses(len(self._classes))

    @property
    def labels(self) -> NDArray[Any]:
        return self.guesses.astype(np.int64) if self.spec.is_multilabel else self._classes[self.guesses]

    def accuracy(self, targets: NDArray[Any]) -> float:
        """An output beyond the classes is never the right one."""
        return np.nan if self.spec.classes is None else np.count_nonzero(self._guesses(None) == targets) / targets.size

    def loss(self, targets: NDArray[Any], weights: NDArray[Any] | None = None) -> float:
        """`weights` are as a `LossRule` holds them."""
        if self.spec.classes is None:
            values = self.spec.scaling.standardised(self.outputs) if self.spec.scaling else self.logits
            return float(np.mean((values - targets) ** 2))
        logits = self.logits
        width = self.outputs.shape[1]
        if not self._is_binary:
            losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(targets)), targets]
        else:
            is_so = targets if self.spec.is_multilabel else np.arange(width) == targets[:, None] - (width == 1)
            cells = np.logaddexp(0, np.where(is_so, -logits, logits))
            if self.spec.is_multilabel:
                return float(np.mean(cells if weights is None else cells * np.where(is_so, weights[:width], 1)))
            losses = cells.mean(axis=1)
        return float(np.average(losses, weights=None if weights is None else weights[targets]))
