"""Carries out a policy on a module that somebody else trains."""

import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from workbench._checks import whole_number
from workbench._engines.torch.copies import check_parameters, checked_module, unwrapped
from workbench._engines.torch.masks import Masks
from workbench._engines.torch.probes import LayerProbe, PassingHook, Watcher
from workbench._engines.torch.tensors import as_array, check_no_shared_memory, outline_of, start_mask, tensor_at
from workbench._graph.outline import Slot
from workbench._graph.shapes import Shape, checked_shape
from workbench._graph.store import Floats, Ints, Marks
from workbench._interop.torch.importer import Reading
from workbench._notices import quoted, warn
from workbench._ops.feature_order import with_their_flattens
from workbench._pruning.criteria import needs_probe
from workbench._pruning.on_modules import channel_refusal, module_pruner, unpruned_warnings
from workbench._pruning.policy import Probe, Weights
from workbench._pruning.pruner import Pruner
from workbench._pruning.pruning import Pruning

_NO_BATCH = np.empty(0, np.int64)


class _LastBatch:
    """Watches the passes of the step before a cut."""

    def __init__(self, module: torch.nn.Module, slots: list[Slot], criterion: object, keeps_grads: bool) -> None:
        layers = [(slot, tensor_at(module, slot)) for slot in slots]
        self.watcher = Watcher(module, layers, inputs=criterion != "taylor", norms_only=criterion == "wanda")
        self._grads: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._layers, self._keeps_grads, self.has_trained = layers, keeps_grads or criterion != "wanda", False
        learning = (weights for _, weights in layers if weights.requires_grad)
        self._handles = [weights.register_post_accumulate_grad_hook(self._note) for weights in learning]  # type: ignore[no-untyped-call]

    def _note(self, weights: torch.Tensor) -> None:
        self.has_trained = True
        if self._keeps_grads and weights.grad is not None:
            self._grads[id(weights)] = weights.grad, weights.grad.detach().clone()

    def close(self) -> None:
        self.watcher.close()
        for handle in self._handles:
            handle.remove()

    def probes(self, masks: Mapping[str, Marks]) -> dict[str, LayerProbe]:
        # The gradient itself has been unscaled and averaged since. The copy is for a loop that has zeroed it in place.
        grads = {key: (own if own.to_dense().any() else copy).to_dense() for key, (own, copy) in self._grads.items()}
        if not all(grad.isfinite().all() for grad in grads.values()):  # A gradient scaler has skipped this step.
            grads = {key: torch.ones_like(grad) for key, grad in grads.items()}
        return {
            slot.name: LayerProbe(slot, masks[slot.name], grads.get(id(weights)), self.watcher)
            for slot, weights in self._layers
        }


class _Unseen:
    def __init__(self, step: int) -> None:
        self._step = step

    def refuse(self) -> NoReturn:
        if self._step == 0:
            raise ValueError("the criterion needs a batch, and at step 0 none has trained: start the schedule later")
        raise ValueError(
            f"the criterion needs a batch for the cut of step {self._step}, but no backward pass has reached the "
            "module since the step before: call step() once after each optimizer.step()"
        )

    gradients = inputs = property(refuse)


class OwnLoop:
    def __init__(self, module: object, pruning: Pruning, seed: int) -> None:
        self._module = module = unwrapped(checked_module("module", module))
        check_parameters(module)
        check_no_shared_memory(module)
        self._outline, self._pruning, self._seed = outline_of(module), pruning, seed
        self._batch: _LastBatch | None = None
        self._hooks: list[Any] = []
        self._optimizers: list[torch.optim.Optimizer] = []
        if pruning.regrow is not None and pruning.regrow.until_step is None:
            raise ValueError(
                "regrow must have an until_step in your own loop, whose length the pruner cannot know; "
                "three quarters of the steps is usual"
            )
        self._seen_shape: Shape | None = None
        start = {slot.name: start_mask(slot.ours(as_array(tensor_at(module, slot)))) for slot in self._outline.layers}
        self._begin(0, start, start, None)
        for message in unpruned_warnings(self._outline):
            warn(message)
        self._cut(0)
        self._watch()

    def _pruner_for(self, start: Mapping[str, Marks], input_shape: Shape | None) -> Pruner:
        """Until a pass has shown the input's shape, one for single weights stands in for one for channels."""
        pruning, graph = self._pruning, None
        if pruning.pattern == "channel" and input_shape is None:
            pruning = pruning.replace(pattern="unstructured", multiple_of=1)
        elif pruning.pattern == "channel" and input_shape is not None:
            try:
                graph = with_their_flattens(Reading(self._module, input_shape).imported.graph)
            except ValueError as error:
                raise channel_refusal(str(error)) from None
        total_steps = max(pruning.schedule.end_step, (pruning.regrow and pruning.regrow.until_step) or 0)
        return module_pruner(pruning, self._outline, graph, start, total_steps=total_steps, seed=self._seed)

    def _begin(
        self, step: int, start: Mapping[str, Marks], masks: Mapping[str, Marks], input_shape: Shape | None
    ) -> None:
        self._pruner = self._pruner_for(start, input_shape)
        self.steps_done, self._start, self._input_shape = step, start, input_shape
        # The bias of a removed channel is held at 0 too, since the optimizer's momentum is out of reach.
        vectors = [it for it in self._outline.slots if it.learns and len(it.shape) == 1]
        self._slots = [it for it in self._outline.layers if it.name in self._pruner.layers]
        held = {slot.name: slot for slot in self._slots + vectors * (input_shape is not None)}
        full = {name: np.broadcast_to(True, slot.our_shape) for name, slot in held.items()}
        self._masks = Masks(self._module, held.values(), full | dict(masks))
        if step == 0 and not self._awaits_shape:
            for message in self._pruner.start_warnings():
                warn(message)

    @property
    def _awaits_shape(self) -> bool:
        return self._pruning.pattern == "channel" and self._input_shape is None

    def step(self) -> None:
        self._masks.zero()
        self._stop_watching()
        if self._awaits_shape:
            if self._seen_shape is None:
                raise ValueError(
                    "pattern ('channel') needs the shape of the module's input, but the module has not been called "
                    "with a tensor: give TorchPruner the module that your loop calls"
                )
            self._begin(self.steps_done, self._start, self._masks.arrays, self._seen_shape)
        self._cut(self.steps_done + 1)
        self.steps_done += 1
        self._watch()

    def _is_due(self, step: int) -> bool:
        steps = self._pruner.steps
        return bool((place := steps.searchsorted(step)) < len(steps) and steps[place] == step)

    def _cut(self, step: int) -> None:
        if not self._is_due(step):
            return
        if self._awaits_shape and self._pruning.schedule.sparsity_at_step(step) > self.sparsity:
            raise ValueError(
                "pattern ('channel') needs the shape of the module's input, and at step 0 no batch has shown it: "
                "start the schedule later"
            )
        edit = self._pruner.edit(self, step, _NO_BATCH)
        cleared = ((self._outline.slot_of(key), marked) for key, marked in edit.cleared.items())
        kept = {it.name: self._masks.arrays[it.name] & ~marked for it, marked in cleared if it and it.learns}
        for slot in (it for it in self._slots if self._optimizers and it.name in edit.masks):
            self._forget(slot, edit.masks[slot.name] > self._masks.arrays[slot.name])
        self._masks.update({**edit.masks, **kept})
        if step == self._pruner.cuts[-1]:
            for message in self._pruner.floor_warnings(self._masks.alive):
                warn(message)

    def _forget(self, slot: Slot, revived: Marks) -> None:
        """The optimizer has gone on gathering momentum for the pruned weights."""
        weights, kept = tensor_at(self._module, slot), torch.from_numpy(slot.theirs(~revived))
        for value in (it for optimizer in self._optimizers for it in optimizer.state.get(weights, {}).values()):
            if isinstance(value, torch.Tensor) and value.shape == weights.shape:
                value.mul_(kept.to(value.device))

    def _watch(self) -> None:
        step, regrowth, criterion = self.steps_done + 1, self._pruner.regrowth, self._pruning.criterion
        regrows = regrowth is not None and regrowth.share_at(step) > 0
        by_gradient = regrows and self._pruning.regrow is not None and self._pruning.regrow.by == "gradient"
        probes = needs_probe(criterion) and self._is_due(step)
        self._batch, self._optimizers = None, []
        if probes or by_gradient:
            self._batch = _LastBatch(self._module, self._slots, criterion if probes else "taylor", by_gradient)
        if regrows:
            optimizers = self._optimizers
            self._hooks.append(register_optimizer_step_post_hook(lambda stepped, *_: optimizers.append(stepped)))
            weakref.finalize(self, self._hooks[-1].remove)  # It is a hook on every optimizer.
        if self._awaits_shape:
            self._hooks.append(self._module.register_forward_pre_hook(PassingHook(self._note_shape)))

    def _note_shape(self, _: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(x := args[0], torch.Tensor) and x.dim() > 1:
            self._seen_shape = (*x.shape[2:], x.shape[1])

    def _stop_watching(self) -> None:
        if self._batch is not None:
            self._batch.close()
        while self._hooks:
            self._hooks.pop().remove()

    def weights(self) -> Weights:
        return self._masks.weights()

    def probe(self, step: int, batch: Ints) -> Mapping[str, Probe]:
        if self._batch is None or not self._batch.has_trained:
            return dict.fromkeys(self._pruner.layers, _Unseen(step))
        return self._batch.probes(self._masks.arrays)

    def dense_gradients(self, step: int, batch: Ints) -> dict[str, Floats]:
        if self._batch is None or not self._batch.has_trained:
            _Unseen(step).refuse()
        return {name: probe.dense_gradients for name, probe in self._batch.probes(self._masks.arrays).items()}

    @property
    def sparsity(self) -> float:
        count = self._pruner.weight_count
        return (count - sum(self._masks.alive[name] for name in self._pruner.layers)) / count

    def masks(self) -> dict[str, torch.Tensor]:
        return {slot.paths[0]: self._masks.as_tensor(slot.name).bool() for slot in self._slots}

    def state(self) -> dict[str, Any]:
        def saved(masks: Mapping[str, Marks]) -> dict[str, torch.Tensor]:
            slots = (slot for slot in self._outline.slots if slot.name in masks)
            return {slot.paths[0]: torch.from_numpy(slot.theirs(masks[slot.name]).copy()) for slot in slots}

        # Quotas are counted from the masks of step 0.
        start = {name: mask for name, mask in self._start.items() if not mask.all()}
        shape = self._input_shape and list(self._input_shape)
        return {
            "step": self.steps_done,
            "masks": saved(self._masks.arrays),
            "start": saved(start),
            "input_shape": shape,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not state.keys() >= {"step", "masks", "start", "input_shape"}:
            raise ValueError(f"state ({state!r:.60}) must be what a TorchPruner's state_dict() gave")
        step, masks, start = whole_number("step", state["step"]), self._read(state["masks"]), self._read(state["start"])
        shape = state["input_shape"] and checked_shape("input_shape", state["input_shape"])
        if shape is None and (odd := masks.keys() ^ set(self._pruner.layers)):
            raise ValueError(
                f"state must come from a pruner of the same layers, but only one prunes {quoted(sorted(odd))}"
            )
        start = {it.name: start.get(it.name, np.broadcast_to(True, it.our_shape)) for it in self._outline.layers}
        self._stop_watching()
        self._begin(step, start, masks, shape)
        self._watch()

    def _read(self, saved: Mapping[str, torch.Tensor]) -> dict[str, Marks]:
        slots, masks = {slot.paths[0]: slot for slot in self._outline.slots}, {}
        for path, mask in saved.items():
            if path not in slots or tuple(mask.shape) != slots[path].shape:
                found = f"has shape {slots[path].shape}" if path in slots else "has no such parameter"
                raise ValueError(f"state has a mask of shape {tuple(mask.shape)} for {path!r}, but the module {found}")
            masks[slots[path].name] = np.array(slots[path].ours(as_array(mask)), bool, order="C")
        return masks
