"""Lists a module's tensors, and copies them to and from NumPy."""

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
from workbench._graph.store import Bools, Buffer, Params, ParamStore

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WEIGHT_NAMES: list[tuple[Any, str]] = [
    ((nn.Linear, *CONVOLUTIONS, nn.Embedding, nn.EmbeddingBag), "weight"),
    (nn.MultiheadAttention, "(in|q|k|v)_proj_weight"),
    ((nn.RNNBase, nn.RNNCellBase), r"weight_(ih|hh|hr)(_l\d+(_reverse)?)?"),
]


def is_transposed_linear(layer: nn.Module) -> bool:
    """Whether the layer is Hugging Face's `Conv1D`, the linear layer of GPT-2 and related models."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def _slots_of(prefix: str, layer: nn.Module) -> Iterator[tuple[torch.Tensor, Slot]]:
    """The layer's own parameters and persistent buffers, each with its slot in the outline."""

    def slot(name: str, tensor: torch.Tensor, kind: Any, groups: int = 0) -> tuple[torch.Tensor, Slot]:
        path = f"{prefix}.{name}".lstrip(".")
        learns = kind != "buffer" and tensor.requires_grad
        dtype = str(tensor.dtype).removeprefix("torch.")
        return tensor, Slot((path,), tuple(tensor.shape), dtype, kind, learns, groups)

    pattern = next((names for kinds, names in _WEIGHT_NAMES if isinstance(layer, kinds)), None)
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
    module = unwrapped(module)
    yield prefix, module
    for name, child in module._modules.items():  # noqa: SLF001
        if child is not None:
            yield from _unwrapped_layers(child, f"{prefix}.{name}".lstrip("."))


def outline_of(module: nn.Module, *, plain_paths: bool = False) -> Outline:
    """The outline of the module's tensors, in which tied tensors share one slot.

    With `plain_paths`, the wrappers of torch.compile and DataParallel add nothing to the names.
    """
    slots: dict[int, Slot] = {}
    layers = _unwrapped_layers(module) if plain_paths else module.named_modules(remove_duplicate=False)
    for prefix, layer in layers:
        for tensor, slot in _slots_of(prefix, layer):
            if known := slots.get(id(tensor)):
                first, second = (slot, known) if slot.kind == "weights" != known.kind else (known, slot)
                slot = replace(first, paths=first.paths + second.paths)
            slots[id(tensor)] = slot
    return Outline(type(module).__name__, tuple(slots.values()))


def embeddings_of(module: nn.Module, outline: Outline) -> list[str]:
    """The names of the embedding tables. One that is tied to a linear layer counts as that layer, and is left out."""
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
        if not tensor.numel():
            continue
        owner = owners.setdefault((tensor.device, tensor.data_ptr()), name)
        if owner != name:
            raise ValueError(
                f"parameters {owner!r} and {name!r} share their memory, but are not one parameter. Tie them as in "
                "b.weight = a.weight, or for a transpose use F.linear(x, a.weight.t()) in forward"
            )


def tensor_at(module: nn.Module, slot: Slot) -> torch.Tensor:
    """The slot's tensor. It is looked up each time, since `forward` may replace a buffer with a new one."""
    found: Any = module
    for name in slot.paths[0].split("."):
        try:
            found = getattr(found, name)
        except AttributeError:
            found = getattr(unwrapped(found), name)
    tensor: torch.Tensor = found
    return tensor


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """The tensor as an array, in float32 if it holds floats. The two may share their memory."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def copy_out(slot: Slot, tensor: torch.Tensor) -> NDArray[Any]:
    """A C-ordered copy of the tensor, in the layout that policies use."""
    shape = None if tensor is None else tuple(tensor.shape)
    if shape != slot.shape:
        raise ValueError(
            f"the module changed the shape of {slot.paths[0]!r} from {slot.shape} to {shape}, so that a run could not "
            "be saved; if it is only a cache, register it with persistent=False"
        )
    return np.array(slot.to_channels_last(as_array(tensor)), order="C")


def copy_in(slot: Slot, tensor: torch.Tensor, array: NDArray[Any]) -> None:
    tensor.detach().copy_(torch.from_numpy(np.require(slot.to_channels_first(array), requirements="W")))


def mask_from_zeros(weights: NDArray[Any]) -> Bools:
    """The mask that the weights imply: zeros count as pruned, unless a layer was initialised to all zeros."""
    mask: Bools = np.not_equal(weights, 0, order="C")
    return mask if 0 < np.count_nonzero(mask) < mask.size else np.broadcast_to(True, mask.shape)


def params_of(module: nn.Module, outline: Outline, masks: dict[str, Bools] | None = None) -> Params:
    params = {}
    for slot in outline.slots:
        params[slot.name] = store = ParamStore()
        store[Buffer.WEIGHTS] = values = copy_out(slot, tensor_at(module, slot))
        if slot.is_layer:
            store[Buffer.MASK] = mask_from_zeros(values) if masks is None else masks[slot.name]
            values += 0  # A mask of PyTorch's leaves -0.0 in place of a negative weight.
    return params


def load_params(module: nn.Module, outline: Outline, params: Params) -> nn.Module:
    for slot in outline.slots:
        copy_in(slot, tensor_at(module, slot), params[slot.name][Buffer.WEIGHTS])
    return module
