"""The session that trains a copy of a user's module. Its caller decides the batches, the cuts and the pauses."""

import math
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch

from workbench._data.part import Samples
from workbench._engines.loss_rule import LossRule
from workbench._engines.protocol import Evaluation, State, UpdateRule
from workbench._engines.torch.losses import TorchLoss
from workbench._engines.torch.masks import Masks, zero_outside
from workbench._engines.torch.module_info import ModuleInfo, ModuleTraits
from workbench._engines.torch.optimizer import Optimizer
from workbench._engines.torch.probes import InputRecorder, LayerProbe
from workbench._engines.torch.runner import Runner
from workbench._engines.torch.tensors import copy_in, copy_out, params_of, tensor_at
from workbench._graph.outline import Slot
from workbench._graph.store import Bools, Buffer, Doubles, Floats, Ints, Key
from workbench._pruning.policy import Edit, Weights

_VALUES_PER_UPLOAD = 1 << 22


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Enable autograd, whatever the caller has switched off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


class TorchSession:
    applies_edits = False

    @_with_autograd()
    def __init__(
        self,
        module_info: ModuleInfo,
        module_traits: ModuleTraits,
        state: State,
        *,
        samples: Samples,
        rule: UpdateRule,
        seed: int,
        frozen: Collection[str],
        loss: LossRule,
    ) -> None:
        self._outline = module_info.outline
        self._samples = samples
        self._seed = seed
        self._runner = Runner(module_info, state.params, module_traits, frozen)
        self._loss_rule = loss
        self._loss = TorchLoss(loss, self._runner.device)
        self._module = self._runner.module
        layers = module_info.outline.layers
        self._masks = Masks(self._module, layers, {slot.name: state.params[slot.name][Buffer.MASK] for slot in layers})
        self._masks.zero()
        tensors = ((slot, tensor_at(self._module, slot)) for slot in module_info.outline.slots if slot.learns)
        self._trained = {slot: tensor for slot, tensor in tensors if tensor.requires_grad}
        self._optimizer = Optimizer(
            rule, {slot.name: tensor for slot, tensor in self._trained.items()}, self._runner.device
        )
        for slot in self._trained:
            saved = state.moments.get((slot.name, Buffer.WEIGHTS), ())
            for moment, values in zip(self._optimizer.moments[slot.name], saved, strict=False):
                copy_in(slot, moment, values[...])

    @_with_autograd()
    def train(self, first_step: int, batches: Ints, rates: Doubles) -> tuple[Doubles, Ints]:
        losses = torch.stack(list(self._steps(first_step, batches, rates)))
        alive = np.tile(list(self._masks.alive.values()), (len(batches), 1))
        return losses.cpu().numpy().astype(np.float64), alive

    def _steps(self, first_step: int, batches: Ints, rates: Doubles) -> Iterator[torch.Tensor]:
        """Train, and yield each step's loss. Nothing here reads from the device, which would wait for it."""
        self._runner.set_training(True)
        steps_per_upload = max(1, _VALUES_PER_UPLOAD // (batches.shape[1] * math.prod(self._samples.source.shape[1:])))
        for done in range(0, len(batches), steps_per_upload):
            uploaded = self._upload(batches[done : done + steps_per_upload])
            for index, batch in enumerate(zip(*uploaded, strict=True), done):
                yield self._runner.forward_backward(batch, self._loss, self._seed, first_step + index)
                self._optimizer.step(first_step + index, float(rates[index]))
                self._masks.zero()

    def _upload(self, indices: Ints) -> list[torch.Tensor]:
        tensors = list(self._runner.upload(self._samples, indices))
        if teacher := self._loss_rule.teacher_outputs:
            for values in (teacher.targets, teacher.entropies):
                tensors.append(torch.from_numpy(values[indices]).to(self._runner.device))
        return tensors

    def weights(self) -> Weights:
        return self._masks.weights()

    @_with_autograd()
    def probe(self, step: int, batch: Ints) -> dict[str, LayerProbe]:
        layers = [(slot, tensor_at(self._module, slot)) for slot in self._outline.layers]
        self._runner.set_training(True)
        try:
            with (
                self._runner.preserving_buffers(),
                closing(InputRecorder(self._module, layers, inputs=True)) as recorder,
            ):
                self._runner.forward_backward(self._upload(batch), self._loss, self._seed, step)
            return {
                slot.name: LayerProbe(slot, self._masks.arrays[slot.name], weights.grad, recorder)
                for slot, weights in layers
            }
        finally:
            self._module.zero_grad()

    def dense_gradients(self, step: int, batch: Ints) -> dict[str, Floats]:
        return {name: probe.dense_gradients for name, probe in self.probe(step, batch).items()}

    def apply(self, edit: Edit) -> None:
        """Apply an edit. A pruned weight's moments go on moving, to no effect, so they are cleared if it regrows."""
        for key, values in edit.values.items():
            if slot := self._slot_of(key):
                copy_in(slot, self._trained[slot], values)
        for name, mask in edit.masks.items():
            if (regrown := mask > self._masks.arrays[name]).any():
                self._clear((name, Buffer.WEIGHTS), regrown)
        for key, marked in edit.cleared.items():
            self._clear(key, marked)
        self._masks.update(edit.masks)
        self._masks.zero()

    def _slot_of(self, key: Key) -> Slot | None:
        slot = self._outline.slot_of(key)
        return slot if slot in self._trained else None

    def _clear(self, key: Key, marked: Bools) -> None:
        if slot := self._slot_of(key):
            kept = torch.from_numpy(slot.to_channels_first(~marked)).to(self._runner.device)
            for tensor in (self._trained[slot], *self._optimizer.moments[slot.name]):
                zero_outside(tensor, kept)

    @_with_autograd()
    def evaluate(self, samples: Samples, *, with_outputs: bool) -> Evaluation:
        return self._runner.evaluate(samples, self._loss_rule, with_outputs=with_outputs)

    def export(self) -> State:
        state = State(params_of(self._module, self._outline, self._masks.arrays))
        for slot in self._trained:
            moments = np.stack([copy_out(slot, moment) for moment in self._optimizer.moments[slot.name]])
            if slot.is_layer:
                moments.view(np.int32)[...] *= self._masks.arrays[slot.name]
            state.moments[slot.name, Buffer.WEIGHTS] = moments
        return state
