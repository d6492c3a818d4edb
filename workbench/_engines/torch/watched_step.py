"""Watches one step of a user's own loop for the inputs and gradients that the next edit reads."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workbench._engines.torch.modes import never_compiled
from workbench._engines.torch.probes import LayerProbe, Watcher
from workbench._engines.torch.ranks import Ranks
from workbench._engines.torch.tensors import as_array, tensor_at
from workbench._graph.outline import Slot
from workbench._graph.store import Marks


class WatchedStep:
    def __init__(
        self, module: torch.nn.Module, slots: list[Slot], *, inputs: bool, gradients: bool, norms_only: bool
    ) -> None:
        self._module = module
        self._layers = [(slot, tensor_at(module, slot)) for slot in slots]
        self._watcher = Watcher(module, self._layers, inputs=inputs, norms_only=norms_only)
        self._keeps_gradients = gradients
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By the id of the weights: their gradient, and a copy for a loop that zeroes it in place."""
        self.has_trained = False
        self._hooks = ExitStack()
        self._hooks.callback(self._watcher.close)
        for weights in (it for _, it in self._layers if it.requires_grad):
            self._hooks.enter_context(weights.register_post_accumulate_grad_hook(self._after_backward))  # type: ignore[no-untyped-call]
        if gradients:
            self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_update))

    @never_compiled
    def _after_backward(self, weights: torch.Tensor) -> None:
        self.has_trained = True
        if self._keeps_gradients and weights.grad is not None:
            self._gradients[id(weights)] = weights.grad, weights.grad.detach().clone()

    @never_compiled
    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """By now the gradients are averaged over the ranks, and unscaled unless the optimizer is a fused one."""
        scale = getattr(optimizer, "grad_scale", None)
        for weights in (it for group in optimizer.param_groups for it in group["params"]):
            if id(weights) in self._gradients and weights.grad is not None:
                gradient = weights.grad.detach() / (1 if scale is None else scale.to(weights.device))
                self._gradients[id(weights)] = gradient, gradient

    def close(self) -> None:
        self._hooks.close()
        for key, (own, copy) in self._gradients.items():
            gradient = (own.detach().clone() if own is not copy and own.to_dense().any() else copy).to_dense()
            self._gradients[key] = gradient, gradient

    def has_lost_tensors(self) -> bool:
        """Whether the module has other parameters than those watched, as after `load_state_dict(assign=True)`."""
        return any(tensor_at(self._module, slot) is not weights for slot, weights in self._layers)

    def is_finite(self) -> bool:
        """Passes whose inputs overflowed are left out. A layer must have another."""
        calls = self._watcher.calls
        for name, seen in calls.items():
            calls[name] = [x for x in seen if x.isfinite().all()]
        return (
            self.has_trained and all(calls.values()) and all(it.isfinite().all() for it, _ in self._gradients.values())
        )

    def pool_inputs(self, ranks: Ranks) -> None:
        """Put the inputs of all ranks in the place of this one's."""
        if ranks.are_several:
            calls = self._watcher.calls
            pooled = ranks.each({name: [as_array(x) for x in seen] for name, seen in calls.items()})
            calls.clear()
            for name, seen in (item for rank in pooled for item in rank.items()):
                calls[name] += map(torch.from_numpy, seen)

    def probes(self, masks: Mapping[str, Marks]) -> dict[str, LayerProbe]:
        gradients = {key: gradient for key, (gradient, _) in self._gradients.items()}
        return {
            slot.name: LayerProbe(slot, masks[slot.name], gradients.get(id(weights)), self._watcher)
            for slot, weights in self._layers
        }
