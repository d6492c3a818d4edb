"""A model as a PyTorch user would write it: stock modules, activations in place, no padding or copying of our own."""

from collections.abc import Iterable

import torch

from workbench import nn

CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


class Flatten(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # In the order of memory, which is free in either layout.
        return (x if x.is_contiguous() else x.movedim(1, -1)).flatten(1)


class _Residual(torch.nn.Module):
    def __init__(self, body: torch.nn.Sequential, shortcut: torch.nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut
        # A ReLU's backward pass reads its output.
        self.add = torch.add if isinstance(body[-1], torch.nn.ReLU) else torch.Tensor.add_

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.add(self.body(x), self.shortcut(x))


class _Concat(torch.nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class _Gate(torch.nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x)


class _Causal(torch.nn.Conv1d):
    """Padded on both sides and trimmed, as the usual TCN is."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)[..., : x.shape[-1]].contiguous()


def torch_model(layers: Iterable[nn.Layer], shape: tuple[int, ...]) -> torch.nn.Sequential:
    modules = []
    for layer in layers:
        modules.append(_module(layer, shape))
        shape = layer.output_shape(shape)
    return torch.nn.Sequential(*modules)


def _module(layer: nn.Layer, shape: tuple[int, ...]) -> torch.nn.Module:
    rank = len(shape) - 1

    def ranked(name: str) -> type[torch.nn.Module]:
        return getattr(torch.nn, f"{name}{rank}d")

    match layer:
        case nn.Dense():
            return torch.nn.Linear(shape[0], layer.units)
        case nn.Conv(padding=((before, 0),)):
            return _Causal(shape[-1], layer.channels, layer.kernel_size, padding=before, dilation=layer.dilation)
        case nn.Conv():
            padding = _even_padding(layer, shape) if layer.padding == "same" else layer.padding
            sizes = (shape[-1], layer.channels, layer.kernel_size, layer.stride, padding)
            return ranked("Conv")(*sizes, groups=layer.groups)
        case nn.BatchNorm():
            return ranked("BatchNorm")(shape[-1])
        case nn.MaxPool():
            return ranked("MaxPool")(layer.kernel_size, layer.stride, layer.padding)
        case nn.AdaptiveAvgPool():
            return ranked("AdaptiveAvgPool")(layer.output_size)
        case nn.ReLU() | nn.Hardswish() | nn.Hardsigmoid():
            return getattr(torch.nn, type(layer).__name__)(inplace=True)
        case nn.Concat():
            return _Concat(torch_model(branch, shape) for branch in layer.branches)
        case nn.Gate():
            return _Gate(*torch_model(layer.layers, shape))
        case nn.Flatten():
            return Flatten()
        case nn.Residual():
            return _Residual(torch_model(layer.layers, shape), torch_model(layer.shortcut, shape))
    raise NotImplementedError(f"no benchmark needed {layer!r} in PyTorch so far")


def _even_padding(conv: nn.Conv, shape: tuple[int, ...]) -> list[int]:
    """Padding, equal on both sides, that gives the output size of "same". Uneven padding would cost PyTorch a copy."""
    rank = len(shape) - 1
    kernels, strides = ([size] * rank if isinstance(size, int) else size for size in (conv.kernel_size, conv.stride))
    axes = zip(shape[:-1], conv.output_shape(shape)[:-1], kernels, strides, strict=True)
    return [max(0, (outputs - 1) * stride + kernel - inputs + 1) // 2 for inputs, outputs, kernel, stride in axes]
