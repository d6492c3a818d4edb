"""Builds a plain PyTorch module from a network."""

import keyword
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from workbench import nn
from workbench._graph.graph import Graph, Node
from workbench._interop.channels_first import ChannelsFirstView
from workbench._interop.names import free_name
from workbench._training.network import Network

# Their output is a new tensor that their backward pass does not read, so a ReLU may overwrite it.
_OVERWRITABLE = (nn.Dense, nn.Conv, nn.BatchNorm, nn.Residual)


def export_module(network: Network) -> torch.nn.Module:
    """A GraphModule, which unlike a class of ours can be saved and loaded where only PyTorch is installed."""
    builder = _Builder(ChannelsFirstView(network))
    builder.graph.output(builder.add(builder.view.graph.nodes, builder.graph.placeholder("x")))
    return fx.GraphModule(builder.root, builder.graph, "Network").eval()


class _Builder:
    def __init__(self, view: ChannelsFirstView) -> None:
        self.view = view
        self.graph = fx.Graph()
        self.root = torch.nn.Module()
        self._paths = _module_paths(view.graph)

    def add(self, nodes: Sequence[Node], x: fx.Node) -> fx.Node:
        overwritable = False
        for node in nodes:
            if node.branches:
                x = self.graph.call_function(operator.add, tuple(self.add(branch, x) for branch in node.branches))
            else:
                self._install(self._paths[node.name], self._filled(node, overwritable))
                x = self.graph.call_module(self._paths[node.name], (self._prepared(node, x),))
            overwritable = isinstance(node.layer, _OVERWRITABLE)
        return x

    def _prepared(self, node: Node, x: fx.Node) -> fx.Node:
        if node.name in self.view.transposed_flattens:
            return self.graph.call_method("permute", (x, 0, *range(2, len(node.input_shape) + 1), 1))
        if isinstance(node.layer, nn.Conv) and _is_lopsided(node.layer, node):
            sides = [side for axis in node.layer._axes(node.input_shape)[::-1] for side in (axis.before, axis.after)]
            return self.graph.call_function(F.pad, (x, sides))
        return x

    def _filled(self, node: Node, overwritable: bool) -> torch.nn.Module:
        # On the meta device nothing is allocated or drawn from the user's random generator.
        with torch.device("meta"):
            module = _empty_module(node, overwritable)
        state = {key: torch.from_numpy(array) for key, array in self.view.arrays(node).items()}
        if isinstance(node.layer, nn.BatchNorm):
            state["num_batches_tracked"] = torch.tensor(0, device="cpu")
        module.load_state_dict(state, assign=True)
        return module

    def _install(self, path: str, module: torch.nn.Module) -> None:
        parent = self.root
        *folders, leaf = path.split(".")
        for folder in folders:
            if not hasattr(parent, folder):
                parent.add_module(folder, torch.nn.Module())
            parent = parent.get_submodule(folder)
        parent.add_module(leaf, module)


def _module_paths(graph: Graph) -> dict[str, str]:
    """Each layer's name as a path of attributes. torch.fx writes these into source code, so they must be harmless."""
    reserved = {False: set(dir(torch.nn.Module())), True: set(dir(fx.GraphModule(torch.nn.Module(), fx.Graph())))}

    def attribute(part: str, at_top: bool) -> str:
        part = re.sub(r"\W", "_", part, flags=re.ASCII) or "_"
        return f"{part}_" if keyword.iskeyword(part) or part in reserved[at_top] else part

    wanted = {
        node.name: ".".join(attribute(part, depth == 0) for depth, part in enumerate(node.name.split(".")))
        for node in graph.walk()
        if not node.branches
    }
    taken = {path[: dot.start()] for path in wanted.values() for dot in re.finditer(r"\.", path)}
    paths = {}
    for name in sorted(wanted, key=lambda name: wanted[name] != name):
        paths[name] = free_name(wanted[name], taken.__contains__)
        taken.add(paths[name])
    return paths


def _is_lopsided(layer: nn.Conv, node: Node) -> bool:
    return any(axis.before != axis.after for axis in layer._axes(node.input_shape))


def _window(layer: nn.Conv | nn.MaxPool | nn.AvgPool, node: Node) -> dict[str, Any]:
    axes = layer._axes(node.input_shape)
    options = {
        "kernel_size": tuple(axis.kernel for axis in axes),
        "stride": tuple(axis.stride for axis in axes),
        "padding": tuple(axis.before for axis in axes),
        "dilation": tuple(axis.dilation for axis in axes),
    }
    return {key: sizes[0] if len(set(sizes)) == 1 else sizes for key, sizes in options.items()}


def _ranked(stem: str, node: Node, *args: Any, **options: Any) -> torch.nn.Module:
    rank = max(1, len(node.input_shape) - 1)
    if rank > 3:
        raise ValueError(f"layer {node.name!r}: PyTorch has no {stem} for {rank} spatial axes")
    module: torch.nn.Module = getattr(torch.nn, f"{stem}{rank}d")(*args, **options)
    return module


def _average_pool(layer: nn.AvgPool, node: Node) -> torch.nn.Module:
    axes = layer._axes(node.input_shape)
    if len(axes) == 3 and any(axis.size < axis.kernel for axis in axes):
        raise ValueError(
            f"layer {node.name!r}: PyTorch's AvgPool3d cannot take an input (shape {node.input_shape}) "
            f"that is smaller than kernel_size ({layer.kernel_size}), even with padding"
        )
    window = _window(layer, node)
    del window["dilation"]
    return _ranked("AvgPool", node, **window, ceil_mode=layer.ceil_mode, count_include_pad=layer.count_include_pad)


def _empty_module(node: Node, overwritable: bool) -> torch.nn.Module:
    inputs = node.input_shape[-1]
    match layer := node.layer:
        case nn.Dense():
            return torch.nn.Linear(inputs, layer.units, bias=layer.bias)
        case nn.Conv():
            window = _window(layer, node) | ({"padding": 0} if _is_lopsided(layer, node) else {})
            return _ranked("Conv", node, inputs, layer.channels, **window, groups=layer.groups, bias=layer.bias)
        case nn.BatchNorm():
            return _ranked("BatchNorm", node, inputs, eps=layer.eps, momentum=layer.momentum)
        case nn.MaxPool():
            return _ranked("MaxPool", node, **_window(layer, node), ceil_mode=layer.ceil_mode)
        case nn.AvgPool():
            return _average_pool(layer, node)
        case nn.AdaptiveAvgPool():
            return _ranked("AdaptiveAvgPool", node, node.output_shape[:-1])
        case nn.ReLU():
            return torch.nn.ReLU(inplace=overwritable)
        case nn.LeakyReLU():
            return torch.nn.LeakyReLU(layer.slope)
        case nn.Sigmoid():
            return torch.nn.Sigmoid()
        case nn.Tanh():
            return torch.nn.Tanh()
        case nn.Flatten():
            return torch.nn.Flatten()
        case nn.Dropout():
            return torch.nn.Dropout(layer.rate)
    raise ValueError(f"layer {node.name!r}: {type(node.layer).__name__} has no counterpart in PyTorch")
