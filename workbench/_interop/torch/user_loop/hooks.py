"""Hooks that tell a pruner what the user does to the module. They hold only the container that they fill."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from workbench._engines.torch.copies import unwrapped
from workbench._engines.torch.probes import TransientHook
from workbench._engines.torch.tensors import as_array
from workbench._graph.outline import Slot
from workbench._graph.shapes import Shape
from workbench._graph.store import Floats


def record_loads(module: torch.nn.Module, slots: Iterable[Slot], loaded: dict[str, Floats], hooks: ExitStack) -> None:
    """Until `hooks` is closed, copy into `loaded` the weights that `load_state_dict` puts into those slots."""
    for slot in slots:
        for path in slot.paths:
            *names, leaf = path.split(".")
            layer = module
            for name in names:
                layer = unwrapped(layer.get_submodule(name))
            hook = TransientHook(partial(_on_load, loaded, leaf, slot))
            hooks.enter_context(layer.register_load_state_dict_post_hook(hook))  # type: ignore[no-untyped-call]


def _on_load(loaded: dict[str, Floats], leaf: str, slot: Slot, layer: torch.nn.Module, _: object) -> None:
    loaded[slot.name] = np.array(slot.to_channels_last(as_array(getattr(layer, leaf))))


def record_input_shape(module: torch.nn.Module, shapes: list[Shape]) -> RemovableHandle:
    """Keep the channels-last shape of the module's latest input as the only item of `shapes`."""
    return module.register_forward_pre_hook(TransientHook(partial(_on_input, shapes)))


def _on_input(shapes: list[Shape], _: torch.nn.Module, args: tuple[Any, ...]) -> None:
    if args and isinstance(x := args[0], torch.Tensor) and x.dim() > 1:
        shapes[:] = [(*x.shape[2:], x.shape[1])]
