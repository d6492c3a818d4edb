"""A user's PyTorch module as an experiment's model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from workbench._engines.torch.module_info import ModuleInfo
from workbench._extras import require

if TYPE_CHECKING:
    import torch


class TorchModel:
    """Any PyTorch module as an `Experiment`'s model, trained by PyTorch. The module is copied, and never changed.

    The weights of its linear, convolution, attention, recurrent and embedding layers are pruned, and go by their
    PyTorch names. Its `forward` takes one batch and returns one tensor. `run.module` is the trained copy.

    Args:
        module: Every run starts from its present weights. One that is exactly 0 counts as pruned.
        device: Where to train: "cpu", "cuda" or "mps".
        channels_first: Whether to move the last axis of the samples to the front, as convolutions expect. With False
            the module gets the data's axes as they are, as a transformer or an LSTM with `batch_first` does.
        input_dtype: torch.float32 if left out, or an integer type for tokens.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        device: str | torch.device = "cpu",
        channels_first: bool = True,
        input_dtype: torch.dtype | None = None,
    ) -> None:
        require("torch", "torch")
        from workbench._engines.torch.inspection.capture import capture_module

        self._info = capture_module(module, device, channels_first, input_dtype)
        self._findings: dict[object, Any] = {}

    def __repr__(self) -> str:
        info = self._info
        weights = sum(slot.size for slot in info.outline.layers)
        place = "not loaded" if info.module is None else f"on {info.device}"
        return f"<TorchModel of {info.outline.class_name}, {weights:,} weights, {place}>"


def module_info_of(model: TorchModel) -> ModuleInfo:
    return model._info  # noqa: SLF001


def findings_of(model: TorchModel) -> dict[object, Any]:
    """What running or tracing the module has shown. It is cached, since every move of a slider builds an experiment."""
    return model._findings  # noqa: SLF001


def model_of(info: ModuleInfo, findings: dict[object, Any]) -> TorchModel:
    """A `TorchModel` of a module that has been captured already, or of one from a file."""
    model = object.__new__(TorchModel)
    vars(model).update(_info=info, _findings=findings)
    return model
