"""Finds out whether a classifier gives logits or probabilities, by the values that it gives with any weights.

Its last operation would not tell: a softmax or a sigmoid may be followed by a clamp, a small constant or an average.
"""

from collections.abc import Iterator
from contextlib import suppress

import torch

from workbench._data.task_spec import TaskSpec
from workbench._engines.torch.module_info import Head
from workbench._engines.torch.runner import Runner

_NOISE_SCALES = (0.1, 1.0, 10.0, 300.0)
_MARGIN = 0.02  # for a constant that was added to keep a logarithm finite
_MAX_SLACK = 0.25


def head_of(runner: Runner, x: torch.Tensor, spec: TaskSpec) -> tuple[Head, bool]:
    """The head in the runner's present mode, and whether the module gives the logarithms of that head's values.

    A log-softmax counts as logits, since the loss's own leaves it as it is.
    """
    if spec.classes is None:
        return "logits", False
    with runner.preserving_buffers():
        scores = runner.scores(runner.call(x)).detach()
    # Logits that are never positive are usual among several classes, but could never predict a binary positive.
    returns_log = spec.is_binary(scores.shape[-1]) and bool((scores <= _MARGIN).all() and (scores < 0).any())
    if not _are_probabilities(scores.exp() if returns_log else scores):
        return "logits", False
    rows = torch.cat([scores, *_perturbed_scores(runner, x)]).flatten(0, -2)
    rows = rows[~rows.isnan().any(dim=1)]
    rows = rows.exp() if returns_log else rows
    if not _are_probabilities(rows) or not rows.any():
        return "logits", False
    return "softmax" if _add_up_to_one(rows) else "sigmoid", returns_log


def _add_up_to_one(rows: torch.Tensor) -> bool:
    """Whether most rows sum to 1. A few may have underflowed.

    A clamp or a constant shows in the extreme values, and moves a sum by no more than those allow.
    """
    slack = _MARGIN + rows.shape[1] * float(rows.min()) + abs(1 - float(rows.max()))
    return bool(((rows.sum(dim=1) - 1).abs() < min(slack, _MAX_SLACK)).float().mean() > 0.9)


def _are_probabilities(values: torch.Tensor) -> bool:
    return bool(((values >= -1e-6) & (values <= 1 + _MARGIN)).all())


def _perturbed_scores(runner: Runner, x: torch.Tensor) -> Iterator[torch.Tensor]:
    """The outputs with noise on the weights and biases. Other parameters are left, as they may have a valid range."""
    perturbed = [
        parameter for path, parameter in runner.module.named_parameters() if parameter.dim() > 1 or "bias" in path
    ]
    originals = [parameter.detach().clone() for parameter in perturbed]
    try:
        for seed, scale in enumerate(_NOISE_SCALES):
            for signed_scale in (scale, -scale):
                generator = torch.Generator().manual_seed(seed)
                for parameter, values in zip(perturbed, originals, strict=True):
                    noise = torch.randn(values.shape, generator=generator, device="cpu")
                    parameter.data.copy_(values + signed_scale * noise.to(values))
                with suppress(ValueError), runner.preserving_buffers():  # A forward may check its own weights.
                    yield runner.scores(runner.call(x)).detach()
    finally:
        for parameter, values in zip(perturbed, originals, strict=True):
            parameter.data.copy_(values)
