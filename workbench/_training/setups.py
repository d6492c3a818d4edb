"""Chooses the kind of setup, and with it the engine, by the kind of model."""

from typing import Any

from workbench._network.network import Network
from workbench._ops.containers import Sequential
from workbench._training.graph_setup import GraphSetup
from workbench._training.module_setup import ModuleSetup
from workbench._training.setup import Setup
from workbench._training.torch_model import TorchModel


def setup_for(model: object, *others: Any, **named: Any) -> Setup:
    if isinstance(model, Sequential | Network):
        return GraphSetup(model, *others, **named)
    if isinstance(model, TorchModel):
        return ModuleSetup(model, *others, **named)
    raise TypeError(
        f"model ({model!r:.60}) must be an nn.Sequential or a Network "
        "(for PyTorch, see interop.from_torch and interop.TorchModel)"
    )
