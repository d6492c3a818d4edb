"""A loss as engines are given it. Its kind follows from the targets and from how the model ends."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from workbench._graph.store import Floats


class TeacherOutputs(NamedTuple):
    """What a teacher asks of the student on each training sample."""

    wanted: Floats
    """(samples, outputs): its softened probabilities, or in a regression its predictions."""
    entropies: Floats
    """(samples,), summed over the outputs. A divergence is a cross-entropy less this."""
    temperature: float
    share: float

    @classmethod
    def of_logits(cls, logits: Floats, temperature: float, share: float, *, is_binary: bool) -> Self:
        softened = logits / np.float32(temperature)
        if is_binary:
            softened = np.stack([softened, np.zeros_like(softened)], axis=-1)
        softened -= softened.max(axis=-1, keepdims=True)
        softened -= np.log(np.exp(softened).sum(axis=-1, keepdims=True))
        chances = np.exp(softened)
        chances[chances < 1e-30] = 0  # Subnormal numbers are slow.
        entropies = -np.einsum("ij,ij->i", *(it.reshape(len(logits), -1) for it in (chances, softened)))
        return cls(np.ascontiguousarray(chances[..., 0] if is_binary else chances), entropies, temperature, share)

    @classmethod
    def of_values(cls, values: Floats, share: float) -> Self:
        return cls(np.ascontiguousarray(values), np.zeros(len(values), np.float32), 1.0, share)


@dataclass(frozen=True, eq=False)
class LossRule:
    weights: Floats | None = None
    """For each output, or each of the two classes of a lone output. Of multi-label data, for a label's presence."""
    smoothing: float = 0.0
    teacher_outputs: TeacherOutputs | None = None

    @property
    def is_plain(self) -> bool:
        return self.weights is None and not self.smoothing and self.teacher_outputs is None

    def for_validation(self) -> "LossRule":
        return LossRule(self.weights)

    def weighs_samples(self, targets: NDArray[Any]) -> bool:
        """If so, a mean loss is a sum over that of the samples' class weights, and not over their number."""
        return self.weights is not None and targets.dtype.kind == "i"

    def total_weight(self, targets: NDArray[Any]) -> float:
        if self.weights is None or not self.weighs_samples(targets):
            return len(targets)
        return float(self.weights[targets].sum(dtype=np.float64))
