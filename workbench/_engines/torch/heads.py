"""Finds out whether a classifier gives logits or probabilities, by the values that it gives with any weights.

Its last operation would not tell: a softmax or a sigmoid may be followed by a clamp, a small constant or an average.
"""

from collections.abc import Iterator
from contextlib import suppress

import torch

from workbench._data.task_spec import TaskSpec
from workbench._engines.torch.module_info import Head
from workbench._engines.torch.runner import Runner

_SPREADS = (0.1, 1.0, 10.0, 300.0)
_MARGIN = 0.02  # for a constant that was added to keep a logarithm finite
_MOST_SLACK = 0.25


def head_of(runner: Runner, x: torch.Tensor, spec: TaskSpec) -> tuple[Head, bool]:
    """The head in the runner's present mode, and whether the module gives the logarithms of that head's values.

    A log-softmax counts as logits, since the loss's own leaves it as it is.
    """
    if spec.classes is None:
        return "logits", False
    with runner.leaving_buffers():
        own = runner.scores(runner.call(x)).detach()
    # Logits that are never positive are usual among several classes, but could never answer a question with yes.
    takes_log = spec.is_binary(own.shape[-1]) and bool((own <= _MARGIN).all() and (own < 0).any())
    if not _are_probabilities(own.exp() if takes_log else own):
        return "logits", False
    rows = torch.cat([own, *_with_other_weights(runner, x)]).flatten(0, -2)
    rows = rows[~rows.isnan().any(dim=1)]
    rows = rows.exp() if takes_log else rows
    if not _are_probabilities(rows) or not rows.any():
        return "logits", False
    return "softmax" if _add_up_to_one(rows) else "sigmoid", takes_log


def _add_up_to_one(rows: torch.Tensor) -> bool:
    """A clamp or a constant shows in the extremes, and moves a sum by no more. A few rows may have underflowed."""
    slack = _MARGIN + rows.shape[1] * float(rows.min()) + abs(1 - float(rows.max()))
    return bool(((rows.sum(dim=1) - 1).abs() < min(slack, _MOST_SLACK)).float().mean() > 0.9)


def _are_probabilities(values: torch.Tensor) -> bool:
    return bool(((values >= -1e-6) & (values <= 1 + _MARGIN)).all())


def _with_other_weights(runner: Runner, x: torch.Tensor) -> Iterator[torch.Tensor]:
    """The outputs with noise on the layers' weights and biases. Other parameters, such as shares, may have a range."""
    shaken = [it for path, it in runner.module.named_parameters() if it.dim() > 1 or "bias" in path]
    originals = [parameter.data for parameter in shaken]
    try:
        for seed, spread in enumerate(_SPREADS):
            for size in (spread, -spread):
                generator = torch.Generator().manual_seed(seed)
                for parameter, values in zip(shaken, originals, strict=True):
                    noise = torch.randn(values.shape, generator=generator, device="cpu")
                    parameter.data = values + size * noise.to(values)
                with suppress(ValueError), runner.leaving_buffers():  # A forward may check its own numbers.
                    yield runner.scores(runner.call(x)).detach()
    finally:
        for parameter, values in zip(shaken, originals, strict=True):
            parameter.data = values
