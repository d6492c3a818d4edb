"""A loss rule in PyTorch."""

from typing import NamedTuple

import torch
from torch.nn import functional

from workbench._engines.loss_rule import LossRule
from workbench._engines.torch.module_info import Head

_LEAST_CHANCE = 1e-30


class Lesson(NamedTuple):
    """A batch's rows of `TeacherOutputs`."""

    wanted: torch.Tensor
    entropies: torch.Tensor


def _log(chances: torch.Tensor) -> torch.Tensor:
    return chances.clamp(min=_LEAST_CHANCE).log()


class TorchLoss:
    """Nothing here reads from the device."""

    def __init__(self, rule: LossRule, device: torch.device) -> None:
        self._rule = rule
        self._weights = None if rule.weights is None else torch.tensor(rule.weights, device=device)

    def __call__(
        self, scores: torch.Tensor, head: Head, targets: torch.Tensor, lesson: Lesson | None = None
    ) -> torch.Tensor:
        temperature = self._rule.teacher_outputs.temperature if self._rule.teacher_outputs else 1.0
        if targets.is_floating_point():
            own = functional.mse_loss(scores, targets)
            taught = functional.mse_loss(scores, lesson.wanted) if lesson else None
        elif head == "sigmoid" or targets.dtype == torch.bool or scores.shape[1] == 1:
            is_chance = head == "sigmoid"
            yes, no = map(_log, (scores, 1 - scores)) if is_chance else map(functional.logsigmoid, (scores, -scores))
            own = self._binary(yes, no, targets)
            taught = _binary_divergence((yes - no) / temperature, lesson) if lesson else None
        else:
            logs = _log(scores) if head == "softmax" else scores.log_softmax(dim=1)
            own = self._of_classes(logs, targets)
            taught = _divergence(logs / temperature, lesson) if lesson else None
        if taught is None or self._rule.teacher_outputs is None:
            return own
        return (1 - self._rule.teacher_outputs.share) * own + self._rule.teacher_outputs.share * temperature**2 * taught

    def _mean(self, total: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self._weights is None:
            return total / len(labels)
        weight = self._weights[labels].sum()
        return total * torch.where(weight > 0, 1 / weight, 0)

    def _of_classes(self, logs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self._weights is None and not self._rule.smoothing:
            return functional.nll_loss(logs, labels)
        smoothing = self._rule.smoothing
        total = functional.cross_entropy(logs, labels, self._weights, reduction="sum", label_smoothing=smoothing)
        return self._mean(total, labels)

    def _binary(self, yes: torch.Tensor, no: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """`yes` and `no` are the logarithms of the chances of the two answers."""
        width = yes.shape[1]
        weights = self._weights
        is_multilabel = targets.dtype == torch.bool
        is_so = targets
        if not is_multilabel:
            is_so = torch.arange(width, device=yes.device) == targets[:, None] - int(width == 1)
        if weights is not None and is_multilabel:
            yes = yes * weights[:width]
        elif weights is not None:
            yes, no = (
                (yes * weights[1], no * weights[0]) if width == 1 else (it * weights[targets, None] for it in (yes, no))
            )
        truth = is_so.float() * (1 - self._rule.smoothing) + self._rule.smoothing / 2
        losses = -(truth * yes + (1 - truth) * no)
        return losses.mean() if is_multilabel or weights is None else self._mean(losses.sum() / width, targets)


def _divergence(softened: torch.Tensor, lesson: Lesson) -> torch.Tensor:
    return functional.cross_entropy(softened, lesson.wanted) - lesson.entropies.mean()


def _binary_divergence(softened: torch.Tensor, lesson: Lesson) -> torch.Tensor:
    entropy = lesson.entropies.mean() / softened.shape[1]
    return functional.binary_cross_entropy_with_logits(softened, lesson.wanted) - entropy
