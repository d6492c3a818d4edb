"""The activations as PyTorch has them, for both the export and the import."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from workbench import nn


class Counterpart(NamedTuple):
    """PyTorch's module and function for one of our activations."""

    module: type[torch.nn.Module]
    function: str
    """The function's name in torch or torch.nn.functional, and as a tensor's method."""
    fields: Mapping[str, str] = {}
    """The op's field for each of PyTorch's arguments."""

    @property
    def options(self) -> dict[str, Any]:
        """PyTorch's arguments in order, with their defaults."""
        arguments = inspect.signature(self.module).parameters.values()
        return {argument.name: argument.default for argument in arguments if argument.default is not argument.empty}


ACTIVATIONS: dict[type, Counterpart] = {
    nn.ReLU: Counterpart(torch.nn.ReLU, "relu"),
    nn.LeakyReLU: Counterpart(torch.nn.LeakyReLU, "leaky_relu", {"negative_slope": "slope"}),
    nn.Sigmoid: Counterpart(torch.nn.Sigmoid, "sigmoid"),
    nn.Tanh: Counterpart(torch.nn.Tanh, "tanh"),
    nn.ReLU6: Counterpart(torch.nn.ReLU6, "relu6"),
    nn.Hardsigmoid: Counterpart(torch.nn.Hardsigmoid, "hardsigmoid"),
    nn.Hardswish: Counterpart(torch.nn.Hardswish, "hardswish"),
    nn.SiLU: Counterpart(torch.nn.SiLU, "silu"),
    nn.GELU: Counterpart(torch.nn.GELU, "gelu", {"approximate": "approximate"}),
    nn.ELU: Counterpart(torch.nn.ELU, "elu", {"alpha": "alpha"}),
}
