"""Carries out a pruning policy on a module that the user's own loop trains."""

import importlib
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workbench._engines.torch.copies import check_parameters, checked_module, plain_path, unwrapped, without_wrappers
from workbench._engines.torch.masks import Masks
from workbench._engines.torch.modes import eager_mode, never_compiled, without_autocast
from workbench._engines.torch.tensors import (
    as_array,
    check_no_shared_memory,
    embeddings_of,
    mask_from_zeros,
    outline_of,
    tensor_at,
)
from workbench._graph.outline import Slot
from workbench._graph.shapes import Shape
from workbench._graph.store import Bools, Floats, Ints
from workbench._interop.torch.importer import ModuleImport
from workbench._interop.torch.user_loop.hooks import record_input_shape, record_loads
from workbench._interop.torch.user_loop.ranks import Ranks
from workbench._interop.torch.user_loop.state import PrunerState, from_state_dict, to_state_dict
from workbench._interop.torch.user_loop.step_recorder import MissingProbe, StepRecorder
from workbench._notices import warn
from workbench._ops.feature_order import with_channels_first_flattens
from workbench._pruning.criteria import needs_probe
from workbench._pruning.on_modules import channel_refusal, module_pruner, unpruned_warnings
from workbench._pruning.policy import Probe, Weights
from workbench._pruning.pruner import Pruner
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import sparsities_at

_NO_BATCH = np.empty(0, np.int64)


def _with_plain_names(pruning: Pruning, module: torch.nn.Module) -> Pruning:
    """The pruning with its layers' names as they are without wrappers such as torch.compile."""
    allocation = pruning.allocation
    if isinstance(allocation, Mapping):
        allocation = {plain_path(module, name) or name: density for name, density in allocation.items()}
    return pruning.replace(
        exclude={plain_path(module, name) or name for name in pruning.exclude}, allocation=allocation
    )


class LoopPruner:
    """The implementation of `TorchPruner`. No hook refers to it, so the hooks go when the user drops the pruner."""

    def __init__(self, module: object, pruning: Pruning, seed: int) -> None:
        self._module = module = unwrapped(checked_module("module", module))
        check_parameters(module)
        check_no_shared_memory(module)
        self._outline = outline_of(module, plain_paths=True)
        self._pruning = _with_plain_names(pruning, module)
        self._seed = seed
        self._input_shapes: list[Shape] = []
        self._loaded: dict[str, Floats] = {}
        """The weights, by layer, that `load_state_dict` has put into the module since the pruner last acted."""
        self._restored_step: int | None = None
        self._reset_hooks()
        if pruning.regrow is not None and pruning.regrow.until_step is None:
            raise ValueError(
                "regrow must have an until_step in your own loop, whose length the pruner cannot know; "
                "three quarters of the steps is usual"
            )
        start = {
            slot.name: mask_from_zeros(slot.to_channels_last(as_array(tensor_at(module, slot))))
            for slot in self._outline.layers
        }
        self._restart(0, start, start, None)
        for message in unpruned_warnings(self._outline):
            warn(message)
        if self._is_due(0):
            self._cut(0)
        self._masks.zero()
        self._install_hooks()

    def _reset_hooks(self) -> None:
        """Set up the attributes that are not pickled."""
        self._ranks = Ranks(self._module)
        self._recording: StepRecorder | None = None
        self._previous_recording: StepRecorder | None = None
        self._optimizers: list[torch.optim.Optimizer] = []
        self._records_loads = False
        self._step_hooks = ExitStack()
        weakref.finalize(self, self._step_hooks.close)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out hooks and process groups, so that a module that holds its pruner can be copied and pickled."""
        return vars(self) | dict.fromkeys(("_ranks", "_recording", "_previous_recording", "_optimizers", "_step_hooks"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_hooks()

    def _record_loads(self) -> None:
        self._records_loads = True
        hooks = ExitStack()
        weakref.finalize(self, hooks.close)
        record_loads(self._module, self._outline.layers, self._loaded, hooks)

    @without_autocast()
    def _make_policy(self, start: Mapping[str, Bools], input_shape: Shape | None) -> Pruner:
        """The policy. Channel pruning needs the input's shape, and is unstructured until a pass has shown that."""
        pruning = self._pruning
        graph = None
        if pruning.pattern == "channel" and input_shape is None:
            pruning = pruning.replace(pattern="unstructured", multiple_of=1)
        elif pruning.pattern == "channel" and input_shape is not None:
            try:
                graph = with_channels_first_flattens(
                    ModuleImport(without_wrappers(self._module), input_shape).imported.graph
                )
            except ValueError as error:
                raise channel_refusal(str(error)) from None
        total_steps = max(pruning.schedule.end_step, (pruning.regrow and pruning.regrow.until_step) or 0)
        embeddings = embeddings_of(self._module, self._outline)
        return module_pruner(
            pruning, self._outline, graph, start, total_steps=total_steps, seed=self._seed, embeddings=embeddings
        )

    def _restart(
        self, step: int, start: Mapping[str, Bools], masks: Mapping[str, Bools], input_shape: Shape | None
    ) -> None:
        """Start over at that step, with a new policy and those masks."""
        self._policy = self._make_policy(start, input_shape)
        self.steps_done = step
        self._start_masks = start
        self._input_shape = input_shape
        self._overdue: list[int] = []
        """The steps whose edits wait for a batch that did not overflow."""
        self._is_synchronized = False
        # The bias of a removed channel is kept at 0 too, since the optimizer's momentum is out of reach.
        vectors = [slot for slot in self._outline.slots if slot.learns and len(slot.shape) == 1]
        self._slots = [slot for slot in self._outline.layers if slot.name in self._policy.layers]
        masked = self._slots if input_shape is None else self._slots + vectors
        slots = {slot.name: slot for slot in masked}
        full = {name: np.broadcast_to(True, slot.channels_last_shape) for name, slot in slots.items()}
        self._masks = Masks(self._module, slots.values(), full | dict(masks))
        if step == 0 and not self._awaits_shape:
            for message in self._policy.start_warnings():
                warn(message)

    @property
    def _awaits_shape(self) -> bool:
        return self._pruning.pattern == "channel" and self._input_shape is None

    @never_compiled
    def step(self) -> None:
        self._step_hooks.close()
        self._adopt_loaded_weights()
        if self._awaits_shape:
            if not self._input_shapes:
                raise ValueError(
                    "pattern ('channel') needs the shape of the module's input, but the module has not been called "
                    "with a tensor: give TorchPruner the module that your loop calls"
                )
            self._restart(self.steps_done, self._start_masks, self._masks.arrays, self._input_shapes[0])
        step = self.steps_done + 1
        if self._is_due(step) and step not in self._overdue:
            self._overdue.append(step)
        if (self._overdue or not self._is_synchronized) and self._ranks.join():
            self._is_synchronized = False
        if not self._is_synchronized:
            self._synchronize()
        self._masks.zero()
        if self._overdue and self._choose_recording():
            while self._overdue:
                self._cut(self._overdue[0])
                self._masks.zero()
                del self._overdue[0]
        self.steps_done = step
        self._install_hooks()

    def _synchronize(self) -> None:
        """Take the first rank's masks and weights. Other seeds may have given the other ranks their own."""
        if self._ranks.is_distributed:
            start, masks, overdue = self._ranks.broadcast((self._start_masks, self._masks.arrays, self._overdue))
            self._restart(self.steps_done, start, masks, self._input_shape)
            self._overdue = overdue
            self._ranks.broadcast_tensors(tensor_at(self._module, slot) for slot in self._slots)
        self._is_synchronized = True

    def _adopt_loaded_weights(self) -> None:
        """Fit the masks to weights that were loaded. Only `step` cuts those, as the user may be done with pruning."""
        if not self._loaded:
            return
        masks = {name: self._masks.arrays[name] for name in self._policy.layers}
        loaded = {name: mask_from_zeros(weights) for name, weights in self._loaded.items()}
        if self._recording is not None and self._recording.parameters_were_replaced():
            self._recording = None
        if self.steps_done == 0:
            self._restart(0, {**self._start_masks, **masks, **loaded}, masks | loaded, self._input_shape)
            if self._is_due(0) and needs_probe(self._pruning.criterion):
                self._overdue = [0]
            elif self._is_due(0):
                self._cut(0)
        elif self._has_other_masks(loaded):
            self._restart(self.steps_done, self._start_masks, masks | loaded, self._input_shape)
            cuts = self._policy.cuts[self._policy.cuts <= self.steps_done]
            # The last cut that raised the sparsity is made again, in case these weights have not had it.
            self._overdue = [int(cuts[sparsities_at(self._pruning.schedule, cuts).argmax()])] if len(cuts) else []
        self._loaded.clear()

    def _has_other_masks(self, loaded: Mapping[str, Bools]) -> bool:
        """Whether loaded weights were pruned otherwise. A rewind to earlier weights of this run keeps the masks."""
        pairs = [(loaded[name], self._masks.arrays[name]) for name in self._policy.layers if name in loaded]
        lacks_live = any((new < old).any() for new, old in pairs)
        has_pruned = any((new > old).any() for new, old in pairs)
        # Live weights can be 0 too, as those just regrown are. The pruner's own state knows better.
        trusts_masks = self._pruning.regrow is not None or self._restored_step == self.steps_done
        return lacks_live and (has_pruned or not trusts_masks)

    def _choose_recording(self) -> bool:
        """Choose the recording for the overdue edits, or return False if they must wait.

        After an overflow, the step before is used if it had none.
        """
        if self._needs(self._overdue) == (False, False):
            return True
        if self._recording is not None and not self._recording.has_trained:
            return True  # The criterion will say what it lacks.
        for recording in (self._recording, self._previous_recording):
            if all(self._ranks.all_gather(recording is not None and recording.is_finite())) and recording is not None:
                if self._pruning.criterion == "wanda":
                    recording.gather_inputs(self._ranks)
                self._recording = recording
                return True
        return False

    def _is_due(self, step: int) -> bool:
        steps = self._policy.steps
        index = steps.searchsorted(step)
        return bool(index < len(steps) and steps[index] == step)

    def _if_due(self, step: int) -> list[int]:
        return [step] if self._is_due(step) else []

    def _cut(self, step: int) -> None:
        if self._awaits_shape and self._pruning.schedule.sparsity_at_step(step) > self._sparsity():
            raise ValueError(
                "pattern ('channel') needs the shape of the module's input, and at step 0 no batch has shown it: "
                "start the schedule later"
            )
        edit = self._policy.edit(self, step, _NO_BATCH)
        if (
            self._is_synchronized
        ):  # Before that, one rank alone may be asking for the masks, and `_synchronize` is to come.
            edit = self._ranks.broadcast(edit)
        cleared = ((self._outline.slot_of(key), marked) for key, marked in edit.cleared.items())
        kept = {slot.name: self._masks.arrays[slot.name] & ~marked for slot, marked in cleared if slot and slot.learns}
        for slot in self._slots:
            if self._optimizers and slot.name in edit.masks:
                self._clear_optimizer_state(slot, edit.masks[slot.name] > self._masks.arrays[slot.name])
        self._masks.update({**edit.masks, **kept})
        if step == self._policy.cuts[-1]:
            for message in self._policy.floor_warnings(self._masks.alive):
                warn(message)

    def _clear_optimizer_state(self, slot: Slot, regrown: Bools) -> None:
        """Clear the optimizers' state for regrown weights, which went on gathering momentum while they were pruned."""
        weights = tensor_at(self._module, slot)
        kept = torch.from_numpy(slot.to_channels_first(~regrown))
        for value in (state for optimizer in self._optimizers for state in optimizer.state.get(weights, {}).values()):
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
        return (regrowth := self._policy.regrowth) is not None and any(regrowth.share_at(step) > 0 for step in steps)

    def _install_hooks(self) -> None:
        """Install the hooks that the coming step needs."""
        if not self._records_loads:
            self._record_loads()
        coming = self._overdue + self._if_due(self.steps_done + 1)
        after = self._if_due(self.steps_done + 2)
        # A gradient scaler overflows now and then on purpose, so gradients are recorded one step early too.
        inputs, gradients = self._needs(coming + after if self._needs(after)[1] else coming)
        self._previous_recording = self._recording if coming else None
        self._recording = None
        optimizers: list[torch.optim.Optimizer] = []  # A local, as the hook below must not refer to the pruner.
        self._optimizers = optimizers
        if inputs or self._awaits_shape:
            importlib.import_module("torch._dynamo")  # `eager_mode` must also hold for what is compiled after this.
        if inputs or gradients:
            norms_only = self._pruning.criterion == "wanda"
            self._recording = StepRecorder(
                self._module, self._slots, inputs=inputs, gradients=gradients, norms_only=norms_only
            )
            self._step_hooks.callback(self._recording.close)
        if self._regrows(coming):
            self._step_hooks.enter_context(
                register_optimizer_step_pre_hook(lambda optimizer, *_: optimizers.append(optimizer))
            )
        if self._awaits_shape:
            self._step_hooks.enter_context(record_input_shape(self._module, self._input_shapes))
            self._step_hooks.enter_context(eager_mode())

    def weights(self) -> Weights:
        """The weights and masks. The cut of step 0 sees weights as they were loaded, even after a step."""
        return {name: (self._loaded.get(name, values), mask) for name, (values, mask) in self._masks.weights().items()}

    def probe(self, step: int, batch: Ints) -> Mapping[str, Probe]:
        if self._recording is None or not self._recording.has_trained:
            return dict.fromkeys(self._policy.layers, MissingProbe(step))
        return self._recording.probes(self._masks.arrays)

    def dense_gradients(self, step: int, batch: Ints) -> dict[str, Floats]:
        if self._recording is None or not self._recording.has_trained:
            MissingProbe(step).refuse()
        return {name: probe.dense_gradients for name, probe in self._recording.probes(self._masks.arrays).items()}

    @property
    def sparsity(self) -> float:
        self._adopt_loaded_weights()
        return self._sparsity()

    def _sparsity(self) -> float:
        count = self._policy.weight_count
        return (count - sum(self._masks.alive[name] for name in self._policy.layers)) / count

    def masks(self) -> dict[str, torch.Tensor]:
        self._adopt_loaded_weights()
        return {slot.paths[0]: self._masks.as_tensor(slot.name).bool() for slot in self._slots}

    def state(self) -> dict[str, Any]:
        self._adopt_loaded_weights()
        state = PrunerState(self.steps_done, self._masks.arrays, self._start_masks, self._input_shape, self._overdue)
        return to_state_dict(state, self._outline)

    def load(self, saved: Mapping[str, Any]) -> None:
        state = from_state_dict(saved, self._module, self._outline, self._policy.layers)
        self._step_hooks.close()
        self._loaded.clear()
        self._restart(state.step, state.start_masks, state.masks, state.input_shape)
        self._masks.zero()
        self._overdue = state.overdue
        self._restored_step = state.step
        self._recording = None
        self._install_hooks()
