"""The phases of a training step that change the weights: the optimizer's, and a magnitude cut's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._engines.native.packed import Matrix
from workbench._engines.native.plan import BatchPlan
from workbench._engines.protocol import UpdateRule
from workbench._graph.store import Ints
from workbench._kernels.optimizer import magnitude_cut, update
from workbench._kernels.optimizer.repack import Repack, repack
from workbench._kernels.runtime.buffers import address_of
from workbench._kernels.runtime.program import KernelCall, Phase
from workbench._pruning.policy import MagnitudeCuts

_KINDS = {"sgd": update.SGD, "adamw": update.ADAMW}
_KINDS |= dict.fromkeys(("rmsprop", "adagrad"), update.MEAN_SQUARE)


class Updates:
    """The optimizer's phase of a plan."""

    def __init__(self, plan: BatchPlan, rule: UpdateRule) -> None:
        self._rule = rule
        self._coefficients = np.zeros((plan.loader.capacity, update.COEFFICIENTS), np.float32)
        kind = _KINDS[rule.kind]
        parameters = plan.parameters.all()
        calls = []
        for key, grads in plan.parameter_grads.items():
            packed = parameters[key]
            arguments = update.Update(
                *(kind, self._coefficients, packed.values, packed.moments[0], packed.moments[1]),
                *(grads, len(grads), grads[0].nbytes, packed.counts, packed.flat),
                **plan.updated_by_rows.get(key, {}),
            )
            cycles = packed.entries * (1.5 + len(grads) / 4)
            calls.append(KernelCall.split(update.update, arguments, cycles=cycles, most=packed.entries))
        plan.emit(*calls)

    def load(self, first_step: int, rates: NDArray[np.float64]) -> None:
        """Set the optimizer's coefficients for the coming steps."""
        rule = self._rule
        rate = rates
        decay: ArrayLike = rule.weight_decay
        beta2 = rule.beta2
        square_weight = 1 - rule.beta2
        bias_correction: ArrayLike = 1.0
        if rule.kind == "adagrad":
            beta2 = square_weight = 1.0
        if rule.kind == "adamw":
            # Python's pow, since NumPy's vector and scalar loops may round differently and a pause would show.
            updates = range(first_step + 1, first_step + len(rates) + 1)
            rate = rates / np.array([1 - rule.beta1**count for count in updates])
            decay = 1 - rates * rule.weight_decay
            bias_correction = 1 / np.sqrt([1 - rule.beta2**count for count in updates])
        columns: list[ArrayLike] = [
            rate,
            decay,
            rule.beta1,
            1 - rule.beta1,
            beta2,
            square_weight,
            bias_correction,
            rule.eps,
        ]
        with np.errstate(over="ignore"):
            for index, column in enumerate(columns):
                self._coefficients[: len(rates), index] = column


class Cuts:
    """The magnitude cut's phases of a step. `hints` has each group's last threshold, and outlasts the layouts."""

    def __init__(self, matrices: dict[str, Matrix], cuts: MagnitudeCuts | None, capacity: int, hints: Ints) -> None:
        self._hints = hints
        self._cuts = cuts
        groups = cuts.groups if cuts else ()
        self._matrices = dict(matrices)
        self._groups = groups
        self._enabled = np.zeros((2, capacity), bool)
        self.cutting, self.training = self._enabled
        """Whether each step cuts and trains. `repack` clears both from the step where a layer needs another layout."""
        self._targets = np.zeros((len(groups), capacity), np.int64)
        self._log = np.zeros((capacity, len(matrices)), np.int64)

    def phases(self) -> list[Phase]:
        calls = [self._cut_call(*pair) for pair in zip(self._groups, self._targets, self._hints, strict=True)]
        return [Phase(calls, self.cutting), Phase(self.repacks() if self._groups else [], self.cutting)]

    def _cut_call(self, floors: Mapping[str, int], targets: Ints, hint: Ints) -> KernelCall:
        numbered = enumerate(self._matrices.items())
        members = [(column, name, matrix) for column, (name, matrix) in numbered if name in floors]
        layers = np.zeros((len(members), magnitude_cut.LAYER_FIELDS), np.int64)
        first_index = 0
        for row, (column, name, matrix) in zip(layers, members, strict=True):
            arrays: dict[int, NDArray[Any]] = {
                magnitude_cut.VALUES: matrix.values,
                magnitude_cut.FLAT: matrix.flat,
                magnitude_cut.MASK: matrix.mask,
                magnitude_cut.FIRST_MOMENT: matrix.moments[0],
                magnitude_cut.SECOND_MOMENT: matrix.moments[1],
                magnitude_cut.COUNTS: matrix.counts,
            }
            row[list(arrays)] = [address_of(array) for array in arrays.values()]
            row[magnitude_cut.FLOOR] = floors[name]
            row[magnitude_cut.FIRST_INDEX] = first_index
            row[magnitude_cut.LOG_COLUMN] = column
            first_index += matrix.mask.size
        entries = sum(matrix.capacity for _, _, matrix in members) + 1
        keys = np.empty(entries, np.int64)
        candidates = np.empty(entries, np.int32)
        arguments = magnitude_cut.MagnitudeCut(
            layers, len(members), targets, hint, keys, candidates, self._log, len(self._matrices)
        )
        return KernelCall(magnitude_cut.prune_smallest, arguments)

    def repacks(self) -> list[KernelCall]:
        calls = []
        for matrix in self._matrices.values():
            arguments = Repack(
                *(matrix.mask, matrix.counts, matrix.flat, matrix.values, matrix.moments[0], matrix.moments[1]),
                *(matrix.min_alive, self._enabled, len(self.cutting)),
                **matrix.repacking(),
            )
            calls.append(KernelCall(repack, arguments))
        return calls

    def load(self, first_step: int, steps: int) -> None:
        if self._cuts is not None:
            self._targets[:, :steps] = self._cuts.targets(first_step, first_step + steps).T
        self.cutting[:steps] = (self._targets[:, :steps] >= 0).any(axis=0)
        self.training[:steps] = True
        self._log[:steps] = [matrix.alive for matrix in self._matrices.values()]

    def alive(self, steps: int) -> NDArray[np.int64]:
        """The number of live weights that each step trained, as (step, layer)."""
        return np.minimum.accumulate(self._log[:steps], axis=0)
