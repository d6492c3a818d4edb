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


def swapped(weight: NDArray[Any], groups: int) -> NDArray[Any]:
    """With the two channel axes, which come first, exchanged within each group."""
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
    """Not 0 for weights that PyTorch stores with their inputs first."""

    @property
    def is_layer(self) -> bool:
        return self.kind == "weights" and self.learns

    @property
    def name(self) -> str:
        return self.paths[0].removesuffix(".weight") if self.is_layer else self.paths[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def ours(self, array: NDArray[Any]) -> NDArray[Any]:
        """Laid out as policies expect a layer's weights: (outputs, *kernel, inputs). A view, where that can be."""
        if not self.is_layer:
            return array
        return np.moveaxis(swapped(array, self.transposed_groups) if self.transposed_groups else array, 1, -1)

    def theirs(self, array: NDArray[Any]) -> NDArray[Any]:
        if not self.is_layer:
            return array
        array = np.moveaxis(array, -1, 1)
        return swapped(array, self.transposed_groups) if self.transposed_groups else array

    @property
    def our_shape(self) -> Shape:
        if not self.is_layer:
            return self.shape
        first, second, *kernel = self.shape
        groups = self.transposed_groups
        return (second * groups, *kernel, first // groups) if groups else (first, *kernel, second)

    def depth_of(self, name: str) -> int:
        """How many parts the name has, if it is this tensor's or that of a module above it; else 0."""
        start, *paths = (f"{it}.".replace(_COMPILED, "") for it in (name, *self.paths))
        return start.count(".") if any(path.startswith(start) for path in paths) else 0


@dataclass(frozen=True)
class Outline:
    """Each slot has a store of its own in a run's parameters, under the slot's name."""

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
        """By layer. The name that comes nearest to a layer decides."""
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
        ours, theirs = ({slot.paths[0]: slot for slot in it.slots} for it in (self, saved))
        lacking = [it for it in theirs if it not in ours]
        extra = [it for it in ours if it not in theirs]
        if lacking or extra:
            parts = [f"lacks {quoted(lacking, 5)}"] * bool(lacking) + [f"also has {quoted(extra, 5)}"] * bool(extra)
            return f"it {', and '.join(parts)}"
        for path, then in theirs.items():
            now = ours[path]
            for what, field in (("shape", "shape"), ("type", "dtype"), ("requires_grad", "learns"), ("names", "paths")):
                if getattr(now, field) != getattr(then, field):
                    return f"{path!r} has {what} {getattr(now, field)}, and had {getattr(then, field)}"
            if now != then:
                return f"{path!r} belongs to another kind of layer"
        return None if self.slots == saved.slots else "it makes its layers in another order"
