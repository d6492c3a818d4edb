"""A module's tensors: which there are, and the way between them and NumPy."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from workbench._engines.torch.copies import unwrapped
from workbench._graph.outline import Outline, Slot
from workbench._graph.store import Buffer, Marks, Params, ParamStore

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WEIGHTS: list[tuple[Any, str]] = [
    ((nn.Linear, *CONVOLUTIONS, nn.Embedding, nn.EmbeddingBag), "weight"),
    (nn.MultiheadAttention, "(in|q|k|v)_proj_weight"),
    ((nn.RNNBase, nn.RNNCellBase), r"weight_(ih|hh|hr)(_l\d+(_reverse)?)?"),
]


def is_transposed_linear(layer: nn.Module) -> bool:
    """Hugging Face's GPT-2 and its kin are made of these."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def _slots_of(prefix: str, layer: nn.Module) -> Iterator[tuple[torch.Tensor, Slot]]:
    def slot(name: str, tensor: torch.Tensor, kind: Any, groups: int = 0) -> tuple[torch.Tensor, Slot]:
        path = f"{prefix}.{name}".lstrip(".")
        learns = kind != "buffer" and tensor.requires_grad
        return tensor, Slot(
            (path,), tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), kind, learns, groups
        )

    pattern = next((names for kinds, names in _WEIGHTS if isinstance(layer, kinds)), None)
    groups = layer.groups if isinstance(layer, CONVOLUTIONS) and layer.transposed else 0
    if is_transposed_linear(layer):
        pattern = "weight"
        groups = 1
    for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
        if pattern and re.fullmatch(pattern, name) and parameter.dim() > 1 and parameter.numel():
            yield slot(name, parameter, "weights", groups)
        else:
            yield slot(name, parameter, "parameter")
    for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False):
        if name not in layer._non_persistent_buffers_set and buffer.layout == torch.strided:  # noqa: SLF001
            yield slot(name, buffer, "buffer")


def _unwrapped_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield prefix, (module := unwrapped(module))
    for name, child in module._modules.items():  # noqa: SLF001
        if child is not None:
            yield from _unwrapped_layers(child, f"{prefix}.{name}".lstrip("."))


def outline_of(module: nn.Module, *, plain_paths: bool = False) -> Outline:
    """With `plain_paths`, the wrappers of torch.compile and DataParallel add nothing to the names."""
    slots: dict[int, Slot] = {}
    for prefix, layer in _unwrapped_layers(module) if plain_paths else module.named_modules(remove_duplicate=False):
        for tensor, slot in _slots_of(prefix, layer):
            if known := slots.get(id(tensor)):
                first, second = (slot, known) if slot.kind == "weights" != known.kind else (known, slot)
                slot = replace(first, paths=first.paths + second.paths)
            slots[id(tensor)] = slot
    return Outline(type(module).__name__, tuple(slots.values()))


def embeddings_of(module: nn.Module, outline: Outline) -> list[str]:
    """The layers that are only looked up. One that is tied to a linear layer is as large as that layer needs."""
    tables: set[int] = set()
    others: set[int] = set()
    for layer in module.modules():
        is_table = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        (tables if is_table else others).update(map(id, layer.parameters(recurse=False)))
    return [slot.name for slot in outline.layers if id(tensor_at(module, slot)) in tables - others]


def check_no_shared_memory(module: nn.Module) -> None:
    owners: dict[object, str] = {}
    for name, tensor in module.named_parameters():
        if type(tensor.data) is not torch.Tensor or tensor.layout != torch.strided:
            raise ValueError(f"parameter {name!r} is sharded, sparse or quantized; only plain tensors can be pruned")
        if tensor.numel() and (owner := owners.setdefault((tensor.device, tensor.data_ptr()), name)) != name:
            raise ValueError(
                f"parameters {owner!r} and {name!r} share their memory, but are not one parameter. Tie them as in "
                "b.weight = a.weight, or for a transpose use F.linear(x, a.weight.t()) in forward"
            )


def tensor_at(module: nn.Module, slot: Slot) -> torch.Tensor:
    """Looked up each time, since `forward` may put a new buffer in the place of an old one."""
    found: Any = module
    for name in slot.paths[0].split("."):
        try:
            found = getattr(found, name)
        except AttributeError:
            found = getattr(unwrapped(found), name)
    tensor: torch.Tensor = found
    return tensor


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """It may share the tensor's memory."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def copied_out(slot: Slot, tensor: torch.Tensor) -> NDArray[Any]:
    if (shape := None if tensor is None else tuple(tensor.shape)) != slot.shape:
        raise ValueError(
            f"the module changed the shape of {slot.paths[0]!r} from {slot.shape} to {shape}, so that a run could not "
            "be saved; if it is only a cache, register it with persistent=False"
        )
    return np.array(slot.ours(as_array(tensor)), order="C")


def copy_in(slot: Slot, tensor: torch.Tensor, array: NDArray[Any]) -> None:
    tensor.detach().copy_(torch.from_numpy(np.require(slot.theirs(array), requirements="W")))


def start_mask(weights: NDArray[Any]) -> Marks:
    """Zeros are taken as pruned, except in a layer that has nothing else: that is a way to initialise it."""
    mask: Marks = np.not_equal(weights, 0, order="C")
    return mask if 0 < np.count_nonzero(mask) < mask.size else np.broadcast_to(True, mask.shape)


def params_of(module: nn.Module, outline: Outline, masks: dict[str, Marks] | None = None) -> Params:
    params = {}
    for slot in outline.slots:
        params[slot.name] = store = ParamStore()
        store[Buffer.WEIGHTS] = values = copied_out(slot, tensor_at(module, slot))
        if slot.is_layer:
            store[Buffer.MASK] = start_mask(values) if masks is None else masks[slot.name]
            values += 0  # A mask of PyTorch's leaves -0.0 in place of a negative weight.
    return params


def load_params(module: nn.Module, outline: Outline, params: Params) -> nn.Module:
    for slot in outline.slots:
        copy_in(slot, tensor_at(module, slot), params[slot.name][Buffer.WEIGHTS])
    return module
