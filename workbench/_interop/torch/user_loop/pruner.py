"""Carries out a policy on a module that somebody else trains."""

import importlib
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workbench._checks import whole_number
from workbench._engines.torch.copies import check_parameters, checked_module, plain_path, unwrapped, without_wrappers
from workbench._engines.torch.masks import Masks
from workbench._engines.torch.modes import eager_mode, never_compiled, without_autocast
from workbench._engines.torch.probes import TransientHook
from workbench._engines.torch.tensors import (
    as_array,
    check_no_shared_memory,
    embeddings_of,
    mask_from_zeros,
    outline_of,
    tensor_at,
)
from workbench._graph.outline import Slot
from workbench._graph.shapes import Shape, checked_shape
from workbench._graph.store import Floats, Ints, Marks
from workbench._interop.torch.importer import Reading
from workbench._interop.torch.user_loop.ranks import Ranks
from workbench._interop.torch.user_loop.step_recorder import StepRecorder
from workbench._notices import quoted, warn
from workbench._ops.feature_order import with_their_flattens
from workbench._pruning.criteria import needs_probe
from workbench._pruning.on_modules import channel_refusal, module_pruner, unpruned_warnings
from workbench._pruning.policy import Probe, Weights
from workbench._pruning.pruner import Pruner
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import sparsities_at

_NO_BATCH = np.empty(0, np.int64)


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


def _with_plain_names(pruning: Pruning, module: torch.nn.Module) -> Pruning:
    allocation = pruning.allocation
    if isinstance(allocation, Mapping):
        allocation = {plain_path(module, name) or name: density for name, density in allocation.items()}
    return pruning.replace(
        exclude={plain_path(module, name) or name for name in pruning.exclude}, allocation=allocation
    )


def _note_loaded(loaded: dict[str, Floats], leaf: str, slot: Slot, layer: torch.nn.Module, _: object) -> None:
    loaded[slot.name] = np.array(slot.ours(as_array(getattr(layer, leaf))))


def _note_shape(shapes: list[Shape], _: torch.nn.Module, args: tuple[Any, ...]) -> None:
    if args and isinstance(x := args[0], torch.Tensor) and x.dim() > 1:
        shapes[:] = [(*x.shape[2:], x.shape[1])]


class OwnLoop:
    """No hook refers to it, so that the hooks go when the user drops the pruner."""

    def __init__(self, module: object, pruning: Pruning, seed: int) -> None:
        self._module = module = unwrapped(checked_module("module", module))
        check_parameters(module)
        check_no_shared_memory(module)
        self._outline = outline_of(module, plain_paths=True)
        self._pruning = _with_plain_names(pruning, module)
        self._seed = seed
        self._seen_shapes: list[Shape] = []
        self._loaded: dict[str, Floats] = {}
        """By layer, the weights that `load_state_dict` has put into the module since the pruner last acted."""
        self._restored_step: int | None = None
        self._start_unhooked()
        if pruning.regrow is not None and pruning.regrow.until_step is None:
            raise ValueError(
                "regrow must have an until_step in your own loop, whose length the pruner cannot know; "
                "three quarters of the steps is usual"
            )
        start = {
            slot.name: mask_from_zeros(slot.ours(as_array(tensor_at(module, slot)))) for slot in self._outline.layers
        }
        self._begin(0, start, start, None)
        for message in unpruned_warnings(self._outline):
            warn(message)
        if self._is_due(0):
            self._cut(0)
        self._masks.zero()
        self._watch()

    def _start_unhooked(self) -> None:
        self._ranks = Ranks(self._module)
        self._batch: StepRecorder | None = None
        self._batch_before: StepRecorder | None = None
        self._optimizers: list[torch.optim.Optimizer] = []
        self._listens = False
        self._watching = ExitStack()
        weakref.finalize(self, self._watching.close)

    def __getstate__(self) -> dict[str, Any]:
        """A module that holds its pruner can be copied and pickled. Hooks and process groups stay behind."""
        return vars(self) | dict.fromkeys(("_ranks", "_batch", "_batch_before", "_optimizers", "_watching"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_unhooked()

    def _listen_for_loads(self) -> None:
        self._listens = True
        hooks = ExitStack()
        weakref.finalize(self, hooks.close)
        for slot in self._outline.layers:
            for *names, leaf in (path.split(".") for path in slot.paths):
                layer = self._module
                for name in names:
                    layer = unwrapped(layer.get_submodule(name))
                hook = TransientHook(partial(_note_loaded, self._loaded, leaf, slot))
                hooks.enter_context(layer.register_load_state_dict_post_hook(hook))  # type: ignore[no-untyped-call]

    @without_autocast()
    def _pruner_for(self, start: Mapping[str, Marks], input_shape: Shape | None) -> Pruner:
        """Until a pass has shown the input's shape, one for single weights stands in for one for channels."""
        pruning = self._pruning
        graph = None
        if pruning.pattern == "channel" and input_shape is None:
            pruning = pruning.replace(pattern="unstructured", multiple_of=1)
        elif pruning.pattern == "channel" and input_shape is not None:
            try:
                graph = with_their_flattens(Reading(without_wrappers(self._module), input_shape).imported.graph)
            except ValueError as error:
                raise channel_refusal(str(error)) from None
        total_steps = max(pruning.schedule.end_step, (pruning.regrow and pruning.regrow.until_step) or 0)
        embeddings = embeddings_of(self._module, self._outline)
        return module_pruner(
            pruning, self._outline, graph, start, total_steps=total_steps, seed=self._seed, embeddings=embeddings
        )

    def _begin(
        self, step: int, start: Mapping[str, Marks], masks: Mapping[str, Marks], input_shape: Shape | None
    ) -> None:
        self._pruner = self._pruner_for(start, input_shape)
        self.steps_done = step
        self._start = start
        self._input_shape = input_shape
        self._overdue: list[int] = []
        """The steps whose edits wait for a batch that did not overflow."""
        self._ranks_agree = False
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

    @never_compiled
    def step(self) -> None:
        self._watching.close()
        self._follow_load()
        if self._awaits_shape:
            if not self._seen_shapes:
                raise ValueError(
                    "pattern ('channel') needs the shape of the module's input, but the module has not been called "
                    "with a tensor: give TorchPruner the module that your loop calls"
                )
            self._begin(self.steps_done, self._start, self._masks.arrays, self._seen_shapes[0])
        step = self.steps_done + 1
        if self._is_due(step) and step not in self._overdue:
            self._overdue.append(step)
        if (self._overdue or not self._ranks_agree) and self._ranks.join():
            self._ranks_agree = False
        if not self._ranks_agree:
            self._agree()
        self._masks.zero()
        if self._overdue and self._choose_batch():
            while self._overdue:
                self._cut(self._overdue[0])
                self._masks.zero()
                del self._overdue[0]
        self.steps_done = step
        self._watch()

    def _agree(self) -> None:
        """Take the first rank's masks and weights. Other seeds may have given the other ranks their own."""
        if self._ranks.is_distributed:
            start, masks, overdue = self._ranks.broadcast((self._start, self._masks.arrays, self._overdue))
            self._begin(self.steps_done, start, masks, self._input_shape)
            self._overdue = overdue
            self._ranks.broadcast_tensors(tensor_at(self._module, slot) for slot in self._slots)
        self._ranks_agree = True

    def _follow_load(self) -> None:
        """Fit the masks to weights that were loaded. Only `step` cuts those, as the user may be done with pruning."""
        if not self._loaded:
            return
        masks = {name: self._masks.arrays[name] for name in self._pruner.layers}
        loaded = {name: mask_from_zeros(weights) for name, weights in self._loaded.items()}
        if self._batch is not None and self._batch.parameters_were_replaced():
            self._batch = None
        if self.steps_done == 0:
            self._begin(0, {**self._start, **masks, **loaded}, masks | loaded, self._input_shape)
            if self._is_due(0) and needs_probe(self._pruning.criterion):
                self._overdue = [0]
            elif self._is_due(0):
                self._cut(0)
        elif self._has_other_masks(loaded):
            self._begin(self.steps_done, self._start, masks | loaded, self._input_shape)
            cuts = self._pruner.cuts[self._pruner.cuts <= self.steps_done]
            # The last cut that raised the sparsity is made again, in case these weights have not had it.
            self._overdue = [int(cuts[sparsities_at(self._pruning.schedule, cuts).argmax()])] if len(cuts) else []
        self._loaded.clear()

    def _has_other_masks(self, loaded: Mapping[str, Marks]) -> bool:
        """Earlier weights of the same training have not, so rewinding to them keeps the masks."""
        pairs = [(loaded[name], self._masks.arrays[name]) for name in self._pruner.layers if name in loaded]
        lacks_live = any((theirs < ours).any() for theirs, ours in pairs)
        has_pruned = any((theirs > ours).any() for theirs, ours in pairs)
        # Live weights can be 0 too, as those just revived are. The pruner's own state knows better.
        trusts_masks = self._pruning.regrow is not None or self._restored_step == self.steps_done
        return lacks_live and (has_pruned or not trusts_masks)

    def _choose_batch(self) -> bool:
        """False if the edits must wait. After an overflow, the step before stands in if it had none."""
        if self._needs(self._overdue) == (False, False):
            return True
        if self._batch is not None and not self._batch.has_trained:
            return True  # The criterion will say what it lacks.
        for batch in (self._batch, self._batch_before):
            if all(self._ranks.all_gather(batch is not None and batch.is_finite())) and batch is not None:
                if self._pruning.criterion == "wanda":
                    batch.gather_inputs(self._ranks)
                self._batch = batch
                return True
        return False

    def _is_due(self, step: int) -> bool:
        steps = self._pruner.steps
        return bool((place := steps.searchsorted(step)) < len(steps) and steps[place] == step)

    def _cut(self, step: int) -> None:
        if self._awaits_shape and self._pruning.schedule.sparsity_at_step(step) > self._sparsity():
            raise ValueError(
                "pattern ('channel') needs the shape of the module's input, and at step 0 no batch has shown it: "
                "start the schedule later"
            )
        edit = self._pruner.edit(self, step, _NO_BATCH)
        if self._ranks_agree:  # Before that, one rank alone may be asking for the masks, and `_agree` is to come.
            edit = self._ranks.broadcast(edit)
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
        weights = tensor_at(self._module, slot)
        kept = torch.from_numpy(slot.theirs(~revived))
        for value in (it for optimizer in self._optimizers for it in optimizer.state.get(weights, {}).values()):
            if isinstance(value, torch.Tensor) and value.shape == weights.shape:
                value.mul_(kept.to(value.device))

    def _needs(self, steps: list[int]) -> tuple[bool, bool]:
        """Whether the edits of those steps read the layers' inputs, and whether their gradients."""
        criterion = self._pruning.criterion
        regrow = self._pruning.regrow
        probes = needs_probe(criterion) and bool(steps)
        by_gradient = regrow is not None and regrow.by == "gradient" and self._regrows(steps)
        return probes and criterion != "taylor", (probes and criterion != "wanda") or by_gradient

    def _regrows(self, steps: list[int]) -> bool:
        return (regrowth := self._pruner.regrowth) is not None and any(regrowth.share_at(step) > 0 for step in steps)

    def _watch(self) -> None:
        if not self._listens:
            self._listen_for_loads()
        coming = self._overdue + [self.steps_done + 1] * self._is_due(self.steps_done + 1)
        after = [self.steps_done + 2] * self._is_due(self.steps_done + 2)
        # A gradient scaler overflows now and then on purpose, so gradients are watched one step early too.
        inputs, gradients = self._needs(coming + after if self._needs(after)[1] else coming)
        self._batch_before = self._batch if coming else None
        self._batch = None
        self._optimizers = optimizers = []
        if inputs or self._awaits_shape:
            importlib.import_module("torch._dynamo")  # `eager_mode` must also hold for what is compiled after this.
        if inputs or gradients:
            norms_only = self._pruning.criterion == "wanda"
            self._batch = StepRecorder(
                self._module, self._slots, inputs=inputs, gradients=gradients, norms_only=norms_only
            )
            self._watching.callback(self._batch.close)
        if self._regrows(coming):
            self._watching.enter_context(register_optimizer_step_pre_hook(lambda it, *_: optimizers.append(it)))
        if self._awaits_shape:
            hook = TransientHook(partial(_note_shape, self._seen_shapes))
            self._watching.enter_context(self._module.register_forward_pre_hook(hook))
            self._watching.enter_context(eager_mode())

    def weights(self) -> Weights:
        """The cut of step 0 sees loaded weights as they were loaded, even if a step has trained since."""
        return {name: (self._loaded.get(name, values), mask) for name, (values, mask) in self._masks.weights().items()}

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
        self._follow_load()
        return self._sparsity()

    def _sparsity(self) -> float:
        count = self._pruner.weight_count
        return (count - sum(self._masks.alive[name] for name in self._pruner.layers)) / count

    def masks(self) -> dict[str, torch.Tensor]:
        self._follow_load()
        return {slot.paths[0]: self._masks.as_tensor(slot.name).bool() for slot in self._slots}

    def state(self) -> dict[str, Any]:
        def saved(masks: Mapping[str, Marks]) -> dict[str, torch.Tensor]:
            slots = (slot for slot in self._outline.slots if slot.name in masks)
            return {slot.paths[0]: torch.from_numpy(slot.theirs(masks[slot.name]).copy()) for slot in slots}

        self._follow_load()
        # Quotas are counted from the masks of step 0.
        start = {name: mask for name, mask in self._start.items() if not mask.all()}
        shape = self._input_shape and list(self._input_shape)
        return {
            "step": self.steps_done,
            "masks": saved(self._masks.arrays),
            "start": saved(start),
            "input_shape": shape,
            "overdue": list(self._overdue),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not state.keys() >= {"step", "masks", "start", "input_shape"}:
            raise ValueError(f"state ({state!r:.60}) must be what a TorchPruner's state_dict() gave")
        step = whole_number("step", state["step"])
        masks = self._read(state["masks"])
        start = self._read(state["start"])
        shape = state["input_shape"] and checked_shape("input_shape", state["input_shape"])
        if shape is None and (odd := masks.keys() ^ set(self._pruner.layers)):
            raise ValueError(
                f"state must come from a pruner of the same layers, but only one prunes {quoted(sorted(odd))}"
            )
        start = {it.name: start.get(it.name, np.broadcast_to(True, it.our_shape)) for it in self._outline.layers}
        overdue = [whole_number("each overdue step", it) for it in state.get("overdue", ())]
        self._watching.close()
        self._loaded.clear()
        self._begin(step, start, masks, shape)
        self._masks.zero()
        self._overdue = overdue
        self._restored_step = step
        self._batch = None
        self._watch()

    def _read(self, saved: Mapping[str, torch.Tensor]) -> dict[str, Marks]:
        slots = {slot.paths[0]: slot for slot in self._outline.slots}
        masks = {}
        for saved_path, mask in saved.items():
            path = plain_path(self._module, saved_path)
            if path not in slots or tuple(mask.shape) != slots[path].shape:
                found = f"has shape {slots[path].shape}" if path in slots else "has no such parameter"
                raise ValueError(f"state has a mask of shape {tuple(mask.shape)} for {path!r}, but the module {found}")
            masks[slots[path].name] = np.array(slots[path].ours(as_array(mask)), bool, order="C")
        return masks
