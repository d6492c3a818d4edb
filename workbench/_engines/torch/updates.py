"""An `UpdateRule` by PyTorch's own functions. The rule's state is only its moments and the run's step."""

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


class Updates:
    def __init__(self, rule: UpdateRule, parameters: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self._rule = rule
        self._parameters = parameters
        self._is_fused = device.type != "mps"
        self.moments = {name: [torch.zeros_like(it) for _ in range(rule.moments)] for name, it in parameters.items()}
        counts_beside = self._is_fused and rule.kind == "adamw"
        self._counts = torch.zeros(len(parameters), dtype=torch.float32, device=device if counts_beside else "cpu")
        self._each_count = list(self._counts)

    @torch.no_grad()
    def step(self, step: int, rate: float) -> None:
        """Use up the gradients. As in PyTorch, a parameter that has none is left alone."""
        rule = self._rule
        values = []
        grads = []
        last = []
        first: list[Any] = []
        for name, parameter in self._parameters.items():
            if (grad := parameter.grad) is not None:
                values.append(parameter)
                grads.append(grad.to_dense() if grad.is_sparse else grad)
                first.append(self.moments[name][0])
                last.append(self.moments[name][-1])
                parameter.grad = None
        self._counts.fill_(step)
        counts = self._each_count[: len(values)]
        shared: dict[str, Any] = {"lr": rate, "weight_decay": rule.weight_decay, "maximize": False}
        if rule.kind == "sgd":
            sgd(values, grads, first, momentum=rule.beta1, dampening=0, nesterov=False, **shared)
        elif rule.kind == "adamw":
            options: dict[str, Any] = {"amsgrad": False, "beta1": rule.beta1, "beta2": rule.beta2, "eps": rule.eps}
            adamw(values, grads, first, last, [], counts, fused=self._is_fused, **options, **shared)
        elif rule.kind == "rmsprop":
            rmsprop(
                values,
                grads,
                first,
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
            adagrad(values, grads, first, counts, lr_decay=0, eps=rule.eps, **shared)
        if (step + 1) % _FLUSH_EVERY == 0:
            for moment in (it for moments in self.moments.values() for it in moments):
                moment.copy_(torch.nn.functional.hardshrink(moment, _NEGLIGIBLE))
