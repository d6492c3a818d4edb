"""The loss as engines are given it. Its kind follows from the targets and from the model's output head."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from workbench._graph.store import Floats


class TeacherOutputs(NamedTuple):
    """The distillation targets that a teacher gives for each training sample."""

    targets: Floats
    """The teacher's softened probabilities, or in a regression its predictions, shaped (samples, outputs)."""
    entropies: Floats
    """The entropy of each sample's targets, summed over the outputs. A KL divergence is a cross-entropy less this."""
    temperature: float
    share: float
    """The share of the distillation loss in the total."""

    @classmethod
    def of_logits(cls, logits: Floats, temperature: float, share: float, *, is_binary: bool) -> Self:
        softened = logits / np.float32(temperature)
        if is_binary:
            softened = np.stack([softened, np.zeros_like(softened)], axis=-1)
        softened -= softened.max(axis=-1, keepdims=True)
        softened -= np.log(np.exp(softened).sum(axis=-1, keepdims=True))
        probabilities = np.exp(softened)
        probabilities[probabilities < 1e-30] = 0  # Subnormal numbers are slow.
        rows = len(logits)
        entropies = -np.einsum("ij,ij->i", probabilities.reshape(rows, -1), softened.reshape(rows, -1))
        targets = np.ascontiguousarray(probabilities[..., 0] if is_binary else probabilities)
        return cls(targets, entropies, temperature, share)

    @classmethod
    def of_values(cls, values: Floats, share: float) -> Self:
        return cls(np.ascontiguousarray(values), np.zeros(len(values), np.float32), 1.0, share)


@dataclass(frozen=True, eq=False)
class LossRule:
    weights: Floats | None = None
    """The class weights: one for each output, or two for a lone output. In multi-label data they weigh positives."""
    smoothing: float = 0.0
    teacher_outputs: TeacherOutputs | None = None

    @property
    def is_plain(self) -> bool:
        return self.weights is None and not self.smoothing and self.teacher_outputs is None

    def for_validation(self) -> "LossRule":
        return LossRule(self.weights)

    def weighs_samples(self, targets: NDArray[Any]) -> bool:
        """Whether a mean loss divides by the sum of the samples' class weights, instead of by their number."""
        return self.weights is not None and targets.dtype.kind == "i"

    def total_weight(self, targets: NDArray[Any]) -> float:
        if self.weights is None or not self.weighs_samples(targets):
            return len(targets)
        return float(self.weights[targets].sum(dtype=np.float64))
