"""Records the gradients and inputs that criteria read, during a module's training passes."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from workbench._engines.torch.layer_inputs import WeightInputs, reader_of
from workbench._engines.torch.modes import eager_mode
from workbench._engines.torch.tensors import as_array
from workbench._forking import cached_property
from workbench._graph.outline import Slot
from workbench._graph.store import Bools, Floats


class TransientHook:
    """A hook that calls a function. In copies and pickles of a module it becomes one that does nothing."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (sys.audit, "workbench.hook")  # It takes any arguments, and unpickles without this package.

    def __call__(self, *arguments: Any) -> None:
        self._function(*arguments)


class InputRecorder:
    """Records the inputs of some layers, by forward hooks.

    With `norms_only`, each input is reduced at once to one row with the same norm in each channel.
    """

    def __init__(
        self, module: nn.Module, layers: Iterable[tuple[Slot, torch.Tensor]], *, inputs: bool, norms_only: bool = False
    ) -> None:
        self._norms_only = norms_only
        self._recorded: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._cleanup = ExitStack()
        if not inputs:
            return
        slots = {id(weights): slot for slot, weights in layers}
        for layer in filter(reader_of, module.modules()):
            slots_by_path = {
                path: slots[id(parameter)] for path, parameter in layer.named_parameters() if id(parameter) in slots
            }
            self._cleanup.enter_context(
                layer.register_forward_hook(TransientHook(partial(self._on_forward, slots_by_path)), with_kwargs=True)
            )
        self._cleanup.enter_context(eager_mode())

    def _on_forward(
        self,
        slots_by_path: dict[str, Slot],
        layer: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        output: Any,
    ) -> None:
        """The forward hook. Under DataParallel the layer is a replica, with other tensors under the same paths."""
        if torch.is_grad_enabled() and (reader := reader_of(layer)):
            read, names = reader
            arguments = dict(zip(names, args, strict=False)) | kwargs
            if isinstance(arguments.get(names[0]), torch.Tensor | PackedSequence):
                slots = {id(attrgetter(path)(layer)): slot for path, slot in slots_by_path.items()}
                with torch.no_grad():  # This also keeps the passes that readers make from being recorded.
                    self._record(slots, read(layer, arguments, output))

    def _record(self, slots: dict[int, Slot], pairs: WeightInputs) -> None:
        for weights, x in pairs:
            if (slot := slots.get(id(weights))) and x.numel():
                groups, remainder = divmod(x.shape[-1], slot.channels_last_shape[-1])
                if not remainder and slot.channels_last_shape[0] % groups == 0:
                    x = x.detach().float()
                    if self._norms_only:
                        x = x.reshape(-1, x.shape[-1]).norm(dim=0)[None]
                    self._recorded[slot.name].append(x)

    def close(self) -> None:
        self._cleanup.close()

    @property
    def calls(self) -> dict[str, list[torch.Tensor]]:
        """The recorded inputs by layer, in the order of the layers' first calls."""
        return self._recorded

    def inputs(self, slot: Slot) -> Floats:
        """A layer's inputs. One without input channels, such as an embedding, gets a row of the others' median norm."""
        if not (recorded := self._recorded.get(slot.name)):
            return np.full((1, slot.channels_last_shape[-1]), self._typical_norm, np.float32)
        same_width = [x.cpu() for x in recorded if x.shape[-1] == recorded[0].shape[-1]]
        return as_array(
            same_width[0] if len(same_width) == 1 else torch.cat([x.reshape(-1, x.shape[-1]) for x in same_width])
        )

    @cached_property
    def _typical_norm(self) -> float:
        squares = [sum(float(x.square().sum()) / x.shape[-1] for x in recorded) for recorded in self._recorded.values()]
        return float(np.sqrt(np.median(squares))) if squares else 1.0


@dataclass(frozen=True)
class LayerProbe:
    """A layer's gradients and inputs. The arrays are made when they are read, one layer at a time."""

    slot: Slot
    mask: Bools
    grad: torch.Tensor | None
    recorder: InputRecorder

    @property
    def dense_gradients(self) -> Floats:
        if self.grad is None:
            return np.zeros(self.mask.shape, np.float32)
        return self.slot.to_channels_last(as_array(self.grad.to_dense()))

    @property
    def gradients(self) -> Floats:
        return np.where(self.mask, self.dense_gradients, np.float32(0))

    @property
    def inputs(self) -> Floats:
        return self.recorder.inputs(self.slot)
