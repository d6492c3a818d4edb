"""Converts a pruner's state to and from the dict that `TorchPruner.state_dict` gives."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench._checks import whole_number
from workbench._engines.torch.copies import plain_path
from workbench._engines.torch.tensors import as_array
from workbench._graph.outline import Outline
from workbench._graph.shapes import Shape, checked_shape
from workbench._graph.store import Bools
from workbench._notices import quoted


class PrunerState(NamedTuple):
    step: int
    masks: Mapping[str, Bools]
    start_masks: Mapping[str, Bools]
    """The masks of step 0, from which the layers' quotas are counted."""
    input_shape: Shape | None
    overdue: list[int]
    """The steps whose edits wait for a batch that did not overflow."""


def to_state_dict(state: PrunerState, outline: Outline) -> dict[str, Any]:
    start_masks = {name: mask for name, mask in state.start_masks.items() if not mask.all()}
    return {
        "step": state.step,
        "masks": _to_tensors(state.masks, outline),
        "start": _to_tensors(start_masks, outline),
        "input_shape": state.input_shape and list(state.input_shape),
        "overdue": list(state.overdue),
    }


def from_state_dict(
    saved: Mapping[str, Any], module: torch.nn.Module, outline: Outline, pruned_layers: Collection[str]
) -> PrunerState:
    """The state in a dict, checked against the module and the layers that are pruned in it."""
    if not isinstance(saved, Mapping) or not saved.keys() >= {"step", "masks", "start", "input_shape"}:
        raise ValueError(f"state ({saved!r:.60}) must be what a TorchPruner's state_dict() gave")
    step = whole_number("step", saved["step"])
    masks = _from_tensors(saved["masks"], module, outline)
    start = _from_tensors(saved["start"], module, outline)
    shape = saved["input_shape"] and checked_shape("input_shape", saved["input_shape"])
    if shape is None and (unmatched := masks.keys() ^ set(pruned_layers)):
        raise ValueError(
            f"state must come from a pruner of the same layers, but only one prunes {quoted(sorted(unmatched))}"
        )
    start = {
        slot.name: start.get(slot.name, np.broadcast_to(True, slot.channels_last_shape)) for slot in outline.layers
    }
    overdue = [whole_number("each overdue step", number) for number in saved.get("overdue", ())]
    return PrunerState(step, masks, start, shape, overdue)


def _to_tensors(masks: Mapping[str, Bools], outline: Outline) -> dict[str, torch.Tensor]:
    """Copies of the masks in PyTorch's layout, under their parameters' paths."""
    slots = (slot for slot in outline.slots if slot.name in masks)
    return {slot.paths[0]: torch.from_numpy(slot.to_channels_first(masks[slot.name]).copy()) for slot in slots}


def _from_tensors(saved: Mapping[str, torch.Tensor], module: torch.nn.Module, outline: Outline) -> dict[str, Bools]:
    slots = {slot.paths[0]: slot for slot in outline.slots}
    masks = {}
    for saved_path, mask in saved.items():
        path = plain_path(module, saved_path)
        if path not in slots or tuple(mask.shape) != slots[path].shape:
            found = f"has shape {slots[path].shape}" if path in slots else "has no such parameter"
            raise ValueError(f"state has a mask of shape {tuple(mask.shape)} for {path!r}, but the module {found}")
        masks[slots[path].name] = np.array(slots[path].to_channels_last(as_array(mask)), bool, order="C")
    return masks
