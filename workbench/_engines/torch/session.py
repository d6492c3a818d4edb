"""Trains a copy of a user's module. What to train, when to cut and when to pause is its caller's business."""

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
from workbench._engines.torch.probes import LayerProbe, Watcher
from workbench._engines.torch.runner import Runner
from workbench._engines.torch.tensors import copied_out, copy_in, params_of, tensor_at
from workbench._engines.torch.updates import Updates
from workbench._graph.outline import Slot
from workbench._graph.store import Buffer, Doubles, Floats, Ints, Key, Marks
from workbench._pruning.policy import Edit, Weights

_VALUES_AN_UPLOAD = 1 << 22


@contextmanager
def _learning() -> Iterator[None]:
    """Whatever the caller has switched off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


class TorchSession:
    edits_itself = False

    @_learning()
    def __init__(
        self,
        held: ModuleInfo,
        module_traits: ModuleTraits,
        state: State,
        *,
        samples: Samples,
        rule: UpdateRule,
        seed: int,
        frozen: Collection[str],
        loss: LossRule,
    ) -> None:
        self._outline = held.outline
        self._samples = samples
        self._seed = seed
        self._runner = Runner(held, state.params, module_traits, frozen)
        self._loss_rule, self._loss = loss, TorchLoss(loss, self._runner.device)
        self._module = self._runner.module
        layers = held.outline.layers
        self._masks = Masks(self._module, layers, {it.name: state.params[it.name][Buffer.MASK] for it in layers})
        self._masks.zero()
        tensors = ((slot, tensor_at(self._module, slot)) for slot in held.outline.slots if slot.learns)
        self._trained = {slot: tensor for slot, tensor in tensors if tensor.requires_grad}
        self._updates = Updates(rule, {slot.name: it for slot, it in self._trained.items()}, self._runner.device)
        for slot in self._trained:
            saved = state.moments.get((slot.name, Buffer.WEIGHTS), ())
            for moment, values in zip(self._updates.moments[slot.name], saved, strict=False):
                copy_in(slot, moment, values[...])

    @_learning()
    def train(self, first_step: int, batches: Ints, rates: Doubles) -> tuple[Doubles, Ints]:
        losses = torch.stack(list(self._steps(first_step, batches, rates)))
        alive = np.tile(list(self._masks.alive.values()), (len(batches), 1))
        return losses.cpu().numpy().astype(np.float64), alive

    def _steps(self, first_step: int, batches: Ints, rates: Doubles) -> Iterator[torch.Tensor]:
        """Nothing here reads from the device, which would wait for it."""
        self._runner.set_training(True)
        at_once = max(1, _VALUES_AN_UPLOAD // (batches.shape[1] * math.prod(self._samples.source.shape[1:])))
        for done in range(0, len(batches), at_once):
            for index, batch in enumerate(zip(*self._upload(batches[done : done + at_once]), strict=True), done):
                yield self._runner.differentiate(batch, self._loss, self._seed, first_step + index)
                self._updates.step(first_step + index, float(rates[index]))
                self._masks.zero()

    def _upload(self, picks: Ints) -> list[torch.Tensor]:
        teacher_outputs = self._loss_rule.teacher_outputs
        taught = (teacher_outputs.wanted[picks], teacher_outputs.entropies[picks]) if teacher_outputs else ()
        return [
            *self._runner.upload(self._samples, picks),
            *(torch.from_numpy(it).to(self._runner.device) for it in taught),
        ]

    def weights(self) -> Weights:
        return self._masks.weights()

    @_learning()
    def probe(self, step: int, batch: Ints) -> dict[str, LayerProbe]:
        layers = [(slot, tensor_at(self._module, slot)) for slot in self._outline.layers]
        self._runner.set_training(True)
        try:
            with self._runner.leaving_buffers(), closing(Watcher(self._module, layers, inputs=True)) as watcher:
                self._runner.differentiate(self._upload(batch), self._loss, self._seed, step)
            return {slot.name: LayerProbe(slot, self._masks.arrays[slot.name], it.grad, watcher) for slot, it in layers}
        finally:
            self._module.zero_grad()

    def dense_gradients(self, step: int, batch: Ints) -> dict[str, Floats]:
        return {name: probe.dense_gradients for name, probe in self.probe(step, batch).items()}

    def apply(self, edit: Edit) -> None:
        """The moments of pruned weights go on moving, to no effect, so they are cleared when one is revived."""
        for key, values in edit.values.items():
            if slot := self._slot_of(key):
                copy_in(slot, self._trained[slot], values)
        for name, mask in edit.masks.items():
            if (revived := mask > self._masks.arrays[name]).any():
                self._clear((name, Buffer.WEIGHTS), revived)
        for key, marked in edit.cleared.items():
            self._clear(key, marked)
        self._masks.update(edit.masks)
        self._masks.zero()

    def _slot_of(self, key: Key) -> Slot | None:
        slot = self._outline.slot_of(key)
        return slot if slot in self._trained else None

    def _clear(self, key: Key, marked: Marks) -> None:
        if slot := self._slot_of(key):
            kept = torch.from_numpy(slot.theirs(~marked)).to(self._runner.device)
            for tensor in (self._trained[slot], *self._updates.moments[slot.name]):
                zero_outside(tensor, kept)

    @_learning()
    def evaluate(self, samples: Samples, *, with_outputs: bool) -> Evaluation:
        return self._runner.evaluate(samples, self._loss_rule, with_outputs=with_outputs)

    def export(self) -> State:
        state = State(params_of(self._module, self._outline, self._masks.arrays))
        for slot in self._trained:
            moments = np.stack([copied_out(slot, moment) for moment in self._updates.moments[slot.name]])
            if slot.is_layer:
                moments.view(np.int32)[...] *= self._masks.arrays[slot.name]
            state.moments[slot.name, Buffer.WEIGHTS] = moments
        return state
