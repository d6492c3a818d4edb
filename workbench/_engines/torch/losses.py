"""Computes a `LossRule` in PyTorch."""

from typing import NamedTuple

import torch
from torch.nn import functional

from workbench._engines.loss_rule import LossRule
from workbench._engines.torch.module_info import Head

_MIN_PROBABILITY = 1e-30


class TeacherBatch(NamedTuple):
    """A batch's rows of `TeacherOutputs`."""

    targets: torch.Tensor
    entropies: torch.Tensor


def _log(probabilities: torch.Tensor) -> torch.Tensor:
    return probabilities.clamp(min=_MIN_PROBABILITY).log()


class TorchLoss:
    """The loss as a function of a batch's scores. It never reads from the device, which would wait for it."""

    def __init__(self, rule: LossRule, device: torch.device) -> None:
        self._rule = rule
        self._weights = None if rule.weights is None else torch.tensor(rule.weights, device=device)

    def __call__(
        self, scores: torch.Tensor, head: Head, targets: torch.Tensor, teacher: TeacherBatch | None = None
    ) -> torch.Tensor:
        teacher_outputs = self._rule.teacher_outputs
        temperature = teacher_outputs.temperature if teacher_outputs else 1.0
        if targets.is_floating_point():
            label_loss = functional.mse_loss(scores, targets)
            teacher_loss = functional.mse_loss(scores, teacher.targets) if teacher else None
        elif head == "sigmoid" or targets.dtype == torch.bool or scores.shape[1] == 1:
            if head == "sigmoid":
                log_positive = _log(scores)
                log_negative = _log(1 - scores)
            else:
                log_positive = functional.logsigmoid(scores)
                log_negative = functional.logsigmoid(-scores)
            label_loss = self._binary_cross_entropy(log_positive, log_negative, targets)
            teacher_loss = _binary_divergence((log_positive - log_negative) / temperature, teacher) if teacher else None
        else:
            log_probabilities = _log(scores) if head == "softmax" else scores.log_softmax(dim=1)
            label_loss = self._cross_entropy(log_probabilities, targets)
            teacher_loss = _divergence(log_probabilities / temperature, teacher) if teacher else None
        if teacher_loss is None or teacher_outputs is None:
            return label_loss
        share = teacher_outputs.share
        return (1 - share) * label_loss + share * temperature**2 * teacher_loss

    def _mean(self, total: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self._weights is None:
            return total / len(labels)
        weight = self._weights[labels].sum()
        return total * torch.where(weight > 0, 1 / weight, 0)

    def _cross_entropy(self, log_probabilities: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self._weights is None and not self._rule.smoothing:
            return functional.nll_loss(log_probabilities, labels)
        smoothing = self._rule.smoothing
        total = functional.cross_entropy(
            log_probabilities, labels, self._weights, reduction="sum", label_smoothing=smoothing
        )
        return self._mean(total, labels)

    def _binary_cross_entropy(
        self, log_positive: torch.Tensor, log_negative: torch.Tensor, targets: torch.Tensor
    ) -> torch.Tensor:
        """The binary cross-entropy, from the log-probabilities of the positive and of the negative class."""
        width = log_positive.shape[1]
        weights = self._weights
        is_multilabel = targets.dtype == torch.bool
        is_positive = targets
        if not is_multilabel:
            is_positive = torch.arange(width, device=log_positive.device) == targets[:, None] - int(width == 1)
        if weights is not None and is_multilabel:
            log_positive = log_positive * weights[:width]
        elif weights is not None and width == 1:
            log_positive = log_positive * weights[1]
            log_negative = log_negative * weights[0]
        elif weights is not None:
            log_positive = log_positive * weights[targets, None]
            log_negative = log_negative * weights[targets, None]
        smoothed = is_positive.float() * (1 - self._rule.smoothing) + self._rule.smoothing / 2
        losses = -(smoothed * log_positive + (1 - smoothed) * log_negative)
        return losses.mean() if is_multilabel or weights is None else self._mean(losses.sum() / width, targets)


def _divergence(softened: torch.Tensor, teacher: TeacherBatch) -> torch.Tensor:
    return functional.cross_entropy(softened, teacher.targets) - teacher.entropies.mean()


def _binary_divergence(softened: torch.Tensor, teacher: TeacherBatch) -> torch.Tensor:
    entropy = teacher.entropies.mean() / softened.shape[1]
    return functional.binary_cross_entropy_with_logits(softened, teacher.targets) - entropy
