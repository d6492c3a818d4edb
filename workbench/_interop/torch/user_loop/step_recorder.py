"""Records, during one step of a user's own loop, the inputs and gradients that the next edit reads."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workbench._engines.torch.modes import never_compiled
from workbench._engines.torch.probes import InputRecorder, LayerProbe
from workbench._engines.torch.tensors import as_array, tensor_at
from workbench._graph.outline import Slot
from workbench._graph.store import Bools
from workbench._interop.torch.user_loop.ranks import Ranks


class StepRecorder:
    """Hooks that record the layers' inputs and gradients until `close` is called."""

    def __init__(
        self, module: torch.nn.Module, slots: list[Slot], *, inputs: bool, gradients: bool, norms_only: bool
    ) -> None:
        self._module = module
        self._layers = [(slot, tensor_at(module, slot)) for slot in slots]
        self._recorder = InputRecorder(module, self._layers, inputs=inputs, norms_only=norms_only)
        self._keeps_gradients = gradients
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each gradient and a copy of it, by the id of its weights. The copy is for a loop that zeroes in place."""
        self.has_trained = False
        self._hooks = ExitStack()
        self._hooks.callback(self._recorder.close)
        for _, weights in self._layers:
            if weights.requires_grad:
                hook = weights.register_post_accumulate_grad_hook(self._after_backward)  # type: ignore[no-untyped-call]
                self._hooks.enter_context(hook)
        if gradients:
            self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_update))

    @never_compiled
    def _after_backward(self, weights: torch.Tensor) -> None:
        self.has_trained = True
        if self._keeps_gradients and weights.grad is not None:
            self._gradients[id(weights)] = weights.grad, weights.grad.detach().clone()

    @never_compiled
    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Take the gradients again, now that they are averaged over the ranks. Only a fused optimizer's are scaled."""
        scale = getattr(optimizer, "grad_scale", None)
        for weights in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if id(weights) in self._gradients and weights.grad is not None:
                gradient = weights.grad.detach() / (1 if scale is None else scale.to(weights.device))
                self._gradients[id(weights)] = gradient, gradient

    def close(self) -> None:
        self._hooks.close()
        for key, (original, copy) in self._gradients.items():
            is_newer = original is not copy and original.to_dense().any()
            gradient = (original.detach().clone() if is_newer else copy).to_dense()
            self._gradients[key] = gradient, gradient

    def parameters_were_replaced(self) -> bool:
        """Whether the module has other parameters than those hooked, as after `load_state_dict(assign=True)`."""
        return any(tensor_at(self._module, slot) is not weights for slot, weights in self._layers)

    def is_finite(self) -> bool:
        """Drop the inputs that overflowed, and say whether each layer still has inputs and finite gradients."""
        calls = self._recorder.calls
        for name, inputs in calls.items():
            calls[name] = [x for x in inputs if x.isfinite().all()]
        return (
            self.has_trained
            and all(calls.values())
            and all(gradient.isfinite().all() for gradient, _ in self._gradients.values())
        )

    def gather_inputs(self, ranks: Ranks) -> None:
        """Replace this rank's inputs with those of all ranks."""
        if ranks.is_distributed:
            calls = self._recorder.calls
            gathered = ranks.all_gather({name: [as_array(x) for x in inputs] for name, inputs in calls.items()})
            calls.clear()
            for name, inputs in (item for rank in gathered for item in rank.items()):
                calls[name] += map(torch.from_numpy, inputs)

    def probes(self, masks: Mapping[str, Bools]) -> dict[str, LayerProbe]:
        gradients = {key: gradient for key, (gradient, _) in self._gradients.items()}
        return {
            slot.name: LayerProbe(slot, masks[slot.name], gradients.get(id(weights)), self._recorder)
            for slot, weights in self._layers
        }


class MissingProbe:
    """The probe of a step that was not recorded. Reading it raises an error that says why."""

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
