"""Carries out an `UpdateRule` with PyTorch's functional optimizers. The only state is the moments and the step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.adagrad import adagrad
from torch.optim.adamw import adamw
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from workbench._engines.protocol import UpdateRule

# The moments of a dead neuron decay for ever, and a CPU is many times slower on subnormal numbers.
_FLUSH_EVERY = 100
_NEGLIGIBLE = 1e-30


class Optimizer:
    def __init__(self, rule: UpdateRule, parameters: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self._rule = rule
        self._parameters = parameters
        self._is_fused = device.type != "mps"
        self.moments = {
            name: [torch.zeros_like(parameter) for _ in range(rule.moments)] for name, parameter in parameters.items()
        }
        counts_on_device = self._is_fused and rule.kind == "adamw"
        self._step_counts = torch.zeros(
            len(parameters), dtype=torch.float32, device=device if counts_on_device else "cpu"
        )
        self._step_count_views = list(self._step_counts)

    @torch.no_grad()
    def step(self, step: int, rate: float) -> None:
        """Update the parameters and clear their gradients. As in PyTorch, one that has no gradient is left alone."""
        rule = self._rule
        values = []
        grads = []
        last_moments = []
        first_moments: list[Any] = []
        for name, parameter in self._parameters.items():
            if (grad := parameter.grad) is not None:
                values.append(parameter)
                grads.append(grad.to_dense() if grad.is_sparse else grad)
                first_moments.append(self.moments[name][0])
                last_moments.append(self.moments[name][-1])
                parameter.grad = None
        self._step_counts.fill_(step)
        counts = self._step_count_views[: len(values)]
        shared: dict[str, Any] = {"lr": rate, "weight_decay": rule.weight_decay, "maximize": False}
        if rule.kind == "sgd":
            sgd(values, grads, first_moments, momentum=rule.beta1, dampening=0, nesterov=False, **shared)
        elif rule.kind == "adamw":
            options: dict[str, Any] = {"amsgrad": False, "beta1": rule.beta1, "beta2": rule.beta2, "eps": rule.eps}
            adamw(values, grads, first_moments, last_moments, [], counts, fused=self._is_fused, **options, **shared)
        elif rule.kind == "rmsprop":
            rmsprop(
                values,
                grads,
                first_moments,
                [],
                [],
                counts,
                alpha=rule.beta2,
                eps=rule.eps,
                momentum=0,
                centered=False,
                **shared,
            )
        else:
            adagrad(values, grads, first_moments, counts, lr_decay=0, eps=rule.eps, **shared)
        if (step + 1) % _FLUSH_EVERY == 0:
            for moment in (moment for moments in self.moments.values() for moment in moments):
                moment.copy_(torch.nn.functional.hardshrink(moment, _NEGLIGIBLE))
