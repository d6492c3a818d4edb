"""The optimizer's phase of a training step."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._engines.native.plan import Plan
from workbench._engines.protocol import UpdateRule
from workbench._kernels import optimizers
from workbench._kernels.program import Call

_KINDS = {"sgd": optimizers.SGD, "adamw": optimizers.ADAMW}


class Updates:
    def __init__(self, plan: Plan, rule: UpdateRule) -> None:
        self._rule = rule
        self._coefficients = np.zeros((plan.feed.capacity, optimizers.COEFFICIENTS), np.float32)
        kind, parameters = _KINDS.get(rule.kind, optimizers.MEAN_SQUARE), plan.parameters.all()
        calls = []
        for key, grads in plan.parameter_grads.items():
            packed = parameters[key]
            arguments = optimizers.Update(
                *(kind, self._coefficients, packed.values, packed.moments[0], packed.moments[1]),
                *(grads, len(grads), grads[0].nbytes, packed.counts, packed.flat),
            )
            cycles = packed.entries * (1.5 + len(grads) / 4)
            calls.append(Call.split(optimizers.update, arguments, cycles=cycles, most=packed.entries))
        plan.emit(*calls)

    def load(self, first_step: int, rates: NDArray[np.float64]) -> None:
        rule = self._rule
        rate, decay, keep2, take2, unbias = rates, rule.weight_decay, rule.beta2, 1 - rule.beta2, 1.0
        if rule.kind == "adagrad":
            keep2 = take2 = 1.0
        columns: list[ArrayLike] = [rate, decay, rule.beta1, 1 - rule.beta1, keep2, take2, unbias, rule.eps]
        if rule.kind == "adamw":
            # Python's pow, since NumPy's vector and scalar loops may round differently and a pause would show.
            updates = range(first_step + 1, first_step + len(rates) + 1)
            columns[0] = rates / np.array([1 - rule.beta1**count for count in updates])
            columns[1] = 1 - rates * rule.weight_decay
            columns[6] = 1 / np.sqrt([1 - rule.beta2**count for count in updates])
        with np.errstate(over="ignore"):
            for index, column in enumerate(columns):
                self._coefficients[: len(rates), index] = column
