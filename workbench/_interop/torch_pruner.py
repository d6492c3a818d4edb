"""The public pruner for a user's own PyTorch loop. It can be imported without PyTorch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from workbench._checks import whole_number
from workbench._extras import require
from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import Schedule

if TYPE_CHECKING:
    import torch


class TorchPruner:
    """Prunes a module in place, in your own training loop: call `step()` after each `optimizer.step()`.

    It prunes the layers that a `TorchModel` would, by the same rules, and adds no parameter or buffer to the module.
    Building it makes the cut of step 0, if there is one. A weight that is exactly 0 by then counts as pruned. A
    criterion that reads gradients or inputs gets those of the batch just trained. `seed` is for random scores.
    """

    def __init__(self, module: torch.nn.Module, pruning: Pruning, *, seed: int = 0) -> None:
        require("torch", "torch")
        from workbench._interop.torch.user_loop.pruner import LoopPruner

        if not isinstance(pruning, Pruning):
            hint = "; write Pruning(schedule)" if isinstance(pruning, Schedule) else ""
            raise TypeError(f"pruning ({pruning!r:.60}) must be a Pruning{hint}")
        self._pruner = LoopPruner(module, pruning, whole_number("seed", seed))

    def __repr__(self) -> str:
        return f"<TorchPruner at step {self._pruner.steps_done}, {self.sparsity:.1%} pruned>"

    def step(self) -> None:
        """Put the pruned weights back to 0, and make the cut of the next step if there is one."""
        self._pruner.step()

    @property
    def sparsity(self) -> float:
        """The share pruned among the weights of the layers that are not excluded."""
        return self._pruner.sparsity

    @property
    def masks(self) -> dict[str, torch.Tensor]:
        """Copies, True where a weight is alive, each under its parameter's name and with its shape and device."""
        return self._pruner.masks()

    def state_dict(self) -> dict[str, Any]:
        """The step and the masks, to save beside the module's and the optimizer's state."""
        return self._pruner.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on exactly as the pruner that gave `state` would have. The weights that it had pruned become 0."""
        self._pruner.load(state)
