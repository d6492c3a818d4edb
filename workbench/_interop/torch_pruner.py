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
    """Prunes a module in place, in your own training loop. Call `step()` after each `optimizer.step()`.

    It prunes the layers that a `TorchModel` would, by the same rules, except that weights behind `weight_norm` or the
    masks of `torch.nn.utils.prune` stay dense, with a warning. It adds no parameter or buffer, so the module keeps its
    `state_dict` keys. Building it makes the cut of step 0, if there is one. A weight that is exactly 0 by then counts
    as pruned.

    `"taylor"`, `"wanda"`, your own criterion and `Regrow` see the batches of the step just trained, through hooks that
    are there only just before a cut. So those criteria cannot cut at step 0. Nor can `pattern="channel"`, which learns
    the input's shape from the first batch. For a regrown weight, the pruner clears the state of whichever optimizer has
    just stepped.

    **Loading weights.** The pruner notices a `load_state_dict` of the module alone, and leaves the loaded weights as
    they are until the next `step()`.

    - Before the first `step()`, it starts again as if it had been built after the load.
    - Later, if the weights have zeros where its masks have none, it takes their zeros as its masks, and cuts them to
      the schedule's present sparsity.
    - Otherwise, as when you rewind to earlier weights, it keeps its masks.

    **Compiled, mixed-precision and distributed training.** Layer names, `masks` and the state leave out the
    `_orig_mod.` and `module.` that wrappers add, though names that have them are understood too.

    - Code from `torch.compile` skips hooks. So in a step whose inputs a criterion or `pattern="channel"` reads, all
      compiled code in the process runs eagerly, until `step()` or until the pruner is deleted. Nothing is compiled
      again.
    - With a `GradScaler`, criteria and regrowth see unscaled gradients. A cut that falls on a step that overflowed uses
      the gradients of the step before, or else waits for the next step that does not overflow. A pruner that is called
      by an optimizer's hook counts only the steps that the scaler lets through.
    - With `DistributedDataParallel`, every rank builds a pruner and calls `step()`. All get the masks of the first
      rank, whatever their seeds. `"wanda"` pools the inputs of all ranks, and your own criterion is decided by those of
      the first.

    Args:
        module: The module or its wrapper, before or after you wrap it. It may be in any float type and on any device,
            and may move to another later.
        pruning: What to prune and when. Its steps count the calls of `step()`. A `Regrow` in it needs an `until_step`,
            because the pruner cannot know how long your loop is.
        seed: The seed for random scores and random regrowth, 0 or more.

    Raises:
        ImportError: If PyTorch is not installed.
        TypeError: If `module` is not a `torch.nn.Module` or is TorchScript, or `pruning` is not a `Pruning`.
        ValueError: If the module has nothing to prune, or has parameters that are lazy, complex, sparse, sharded or
            quantized, or that share their memory without being tied. Also if `pruning` names an unknown layer, regrows
            without an `until_step`, or needs a batch at step 0.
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
        """Put the pruned weights back to exactly 0, and make the cut of the next step if there is one.

        This undoes whatever momentum and weight decay did to those weights.

        Raises:
            ValueError: If the cut needs gradients or inputs, and no backward pass has reached the module since the last
                call. With `pattern="channel"`, also if the module has not been called with a tensor, or `from_torch`
                cannot read it.
        """
        self._pruner.step()

    @property
    def sparsity(self) -> float:
        """The share pruned among the weights of the layers that are not excluded."""
        return self._pruner.sparsity

    @property
    def masks(self) -> dict[str, torch.Tensor]:
        """A dict from parameter names to copies of their masks, which are True where a weight is alive.

        Each mask has its parameter's shape and device.
        """
        return self._pruner.masks()

    def state_dict(self) -> dict[str, Any]:
        """The pruner's state. With the module's and the optimizer's, it resumes a training exactly.

        Returns:
            The step and the masks, as numbers and tensors on the CPU, which `torch.save` can write.
        """
        return self._pruner.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on exactly as the pruner that gave `state` would have. The weights that it had pruned become 0.

        You may load the module's state before or after this.

        Args:
            state: What `state_dict()` returned.

        Raises:
            ValueError: If `state` is not a pruner's state, or has other layers or shapes. Nothing is changed then.
        """
        self._pruner.load(state)
