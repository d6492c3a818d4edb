"""Networks and schedules to and from other tools: PyTorch, ONNX, TF-MOT and entrenar."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from workbench._extras import require as _require
from workbench._interop.schedules.reader import schedule_from_config
from workbench._interop.schedules.tfmot import schedule_to_tfmot
from workbench._training.network import Network

if TYPE_CHECKING:
    import torch

__all__ = ["from_torch", "schedule_from_config", "schedule_to_tfmot", "to_onnx", "to_torch"]


def from_torch(module: "torch.nn.Module", input_shape: Sequence[int]) -> Network:
    """A network that computes what a PyTorch module does. The module is left as it was.

    `input_shape` is channels-last and leaves out the batch: (28, 28, 1) for a module that takes (N, 1, 28, 28).
    Layers keep their PyTorch names, and a weight that is exactly 0 is masked. An operation that no layer here matches
    raises a ValueError with its name and place.
    """
    _require("torch", "torch")
    from workbench._interop.torch.importer import import_module

    return import_module(module, input_shape)


def to_torch(network: Network) -> "torch.nn.Module":
    """A module of stock PyTorch layers, in eval mode, that takes channels-first input. Pruned weights are zeros.

    Its submodules have the layers' names, so an imported model can load the result's `state_dict()`.
    """
    _require("torch", "torch")
    from workbench._interop.torch.export import export_module

    return export_module(network)


def to_onnx(network: Network, path: str | os.PathLike[str]) -> None:
    """Write an ONNX file that takes channels-first float32 batches of any size. Pruned weights are zeros.

    Its metadata says how to prepare the input and what each output means.
    """
    _require("onnx", "onnx")
    from workbench._interop.onnx.file import write_onnx

    write_onnx(network, path)
