"""Keeps the pruned weights of a module at 0, on whatever device they are."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from workbench._engines.torch.tensors import as_array, tensor_at
from workbench._graph.outline import Slot
from workbench._graph.store import Bools
from workbench._pruning.live import PIECE
from workbench._pruning.policy import Weights

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_WEIGHTS_FOR_WIDE_MASKS = 1 << 22


def zero_outside(tensor: torch.Tensor, mask: torch.Tensor) -> None:
    """Zero the tensor wherever the mask is 0.

    Multiplying the bits is many times quicker than masked_fill, and leaves neither -0.0 nor NaN.
    """
    bits = tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()])
    if mask.dtype == bits.dtype or not mask.is_cpu:
        bits.mul_(mask)
        return
    pieces = 1 + mask.numel() // PIECE  # A CPU first makes a wide copy of the mask, which had better fit its cache.
    for rows, kept in zip(bits.chunk(pieces), mask.chunk(pieces), strict=True):
        rows.mul_(kept)


class Masks:
    """The masks of a module's layers, as arrays and on the device. Only `zero` changes the module."""

    def __init__(self, module: torch.nn.Module, slots: Iterable[Slot], masks: Mapping[str, Bools]) -> None:
        self._module = module
        self._slots = {slot.name: slot for slot in slots}
        self.arrays: dict[str, Bools] = {}
        """The masks by layer, in the layout that policies use. They are replaced, and never edited."""
        self.alive: dict[str, int] = {}
        self._on_device: dict[str, torch.Tensor] = {}
        # Masks as wide as the weights are quicker to apply, and bytes take less memory.
        self._dtype = (
            torch.int32
            if sum(slot.size for slot in self._slots.values()) <= _MAX_WEIGHTS_FOR_WIDE_MASKS
            else torch.int8
        )
        self.update({name: masks[name] for name in self._slots})

    def update(self, masks: Mapping[str, Bools]) -> None:
        for name, mask in masks.items():
            self.arrays[name] = mask
            self.alive[name] = int(np.count_nonzero(mask))
            self._on_device.pop(name, None)
            if self.alive[name] < mask.size:
                self._on_device[name] = self.as_tensor(name).to(self._dtype)

    def as_tensor(self, name: str) -> torch.Tensor:
        """A mask as 0 and 1, on the device of its weights. On the CPU it may share the array's memory."""
        slot = self._slots[name]
        tensor = torch.from_numpy(np.require(slot.to_channels_first(self.arrays[name]), requirements="W").view(np.int8))
        return tensor.to(tensor_at(self._module, slot).device)

    def zero(self) -> None:
        for name, mask in self._on_device.items():
            weights = tensor_at(self._module, self._slots[name])
            if mask.device != weights.device:  # Trainers move a module after its pruner has been made.
                mask = self._on_device[name] = mask.to(weights.device)
            zero_outside(weights, mask)

    def weights(self) -> Weights:
        return {
            name: (slot.to_channels_last(as_array(tensor_at(self._module, slot))), self.arrays[name])
            for name, slot in self._slots.items()
        }
