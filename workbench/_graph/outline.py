"""A PyTorch module without its code: the tensors that it holds, and which of them are weights that can be pruned."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from workbench._graph.shapes import Shape
from workbench._graph.store import Buffer, Key
from workbench._notices import quoted

_COMPILED = "_orig_mod."  # what torch.compile adds to a path


def swap_channel_axes(weight: NDArray[Any], groups: int) -> NDArray[Any]:
    """The weight with its two channel axes, which come first, exchanged within each group."""
    by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return by_group.reshape(-1, *by_group.shape[2:])


@dataclass(frozen=True)
class Slot:
    """One tensor, under all the paths that lead to it. Its `shape` is PyTorch's."""

    paths: tuple[str, ...]
    shape: Shape
    dtype: str
    kind: Literal["weights", "parameter", "buffer"]
    learns: bool
    transposed_groups: int = 0
    """The number of groups of weights that PyTorch stores with their inputs first; 0 for all other tensors."""

    @property
    def is_layer(self) -> bool:
        return self.kind == "weights" and self.learns

    @property
    def name(self) -> str:
        return self.paths[0].removesuffix(".weight") if self.is_layer else self.paths[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def to_channels_last(self, array: NDArray[Any]) -> NDArray[Any]:
        """The tensor channels last, as policies expect weights: (outputs, *kernel, inputs). A view, if possible."""
        if not self.is_layer:
            return array
        return np.moveaxis(swap_channel_axes(array, self.transposed_groups) if self.transposed_groups else array, 1, -1)

    def to_channels_first(self, array: NDArray[Any]) -> NDArray[Any]:
        """The array in PyTorch's layout, which undoes `to_channels_last`."""
        if not self.is_layer:
            return array
        array = np.moveaxis(array, -1, 1)
        return swap_channel_axes(array, self.transposed_groups) if self.transposed_groups else array

    @property
    def channels_last_shape(self) -> Shape:
        if not self.is_layer:
            return self.shape
        first, second, *kernel = self.shape
        groups = self.transposed_groups
        return (second * groups, *kernel, first // groups) if groups else (first, *kernel, second)

    def depth_of(self, name: str) -> int:
        """The number of parts in `name`, if it names this tensor or a module above it; else 0."""
        prefix = f"{name}.".replace(_COMPILED, "")
        paths = (f"{path}.".replace(_COMPILED, "") for path in self.paths)
        return prefix.count(".") if any(path.startswith(prefix) for path in paths) else 0


@dataclass(frozen=True)
class Outline:
    """A module's class name and tensors. A run's parameters have a store for each slot, under the slot's name."""

    class_name: str
    slots: tuple[Slot, ...]

    @property
    def layers(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.is_layer]

    def under(self, names: Iterable[str]) -> list[Slot]:
        """The tensors of those names, and all those in the modules of those names."""
        names = list(names)
        return [slot for slot in self.slots if any(map(slot.depth_of, names))]

    def slot_of(self, key: Key) -> Slot | None:
        """The tensor that a policy means by a layer's weights or bias."""
        name, role = key
        paths = {f"{name}.bias"} if role == Buffer.BIAS else {f"{name}.weight", name}
        return next((slot for slot in self.slots if paths.intersection(slot.paths)), None)

    def check_names(self, argument: str, names: Iterable[str]) -> None:
        for name in names:
            if not any(slot.kind == "weights" for slot in self.under([name])):
                raise ValueError(
                    f"{argument} names {name!r}, which is no layer of the module with weights to prune, and holds "
                    f"none; those are {quoted((slot.name for slot in self.layers), 50)}"
                )

    def densities(self, allocation: Mapping[str, float]) -> dict[str, float]:
        """The allocation's density for each layer that it covers. The most specific name decides."""
        self.check_names("allocation", allocation)
        found: dict[str, float] = {}
        for slot in self.layers:
            depth = max(map(slot.depth_of, allocation), default=0)
            nearest = {density: name for name, density in allocation.items() if 0 < slot.depth_of(name) == depth}
            if len(nearest) > 1:
                raise ValueError(f"allocation gives different densities to {quoted(nearest.values())}, which are tied")
            if nearest:
                (found[slot.name],) = nearest
        return found

    def difference_from(self, saved: "Outline") -> str | None:
        """The first thing that keeps the tensors of `saved` from taking the place of these."""
        slots = {slot.paths[0]: slot for slot in self.slots}
        saved_slots = {slot.paths[0]: slot for slot in saved.slots}
        lacking = [path for path in saved_slots if path not in slots]
        extra = [path for path in slots if path not in saved_slots]
        if lacking or extra:
            parts = [f"{verb} {quoted(paths, 5)}" for verb, paths in (("lacks", lacking), ("also has", extra)) if paths]
            return f"it {', and '.join(parts)}"
        for path, saved_slot in saved_slots.items():
            slot = slots[path]
            for what, field in (("shape", "shape"), ("type", "dtype"), ("requires_grad", "learns"), ("names", "paths")):
                if getattr(slot, field) != getattr(saved_slot, field):
                    return f"{path!r} has {what} {getattr(slot, field)}, and had {getattr(saved_slot, field)}"
            if slot != saved_slot:
                return f"{path!r} belongs to another kind of layer"
        return None if self.slots == saved.slots else "it makes its layers in another order"
