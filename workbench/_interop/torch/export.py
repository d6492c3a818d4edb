"""The PyTorch back end: a network as a module of stock layers."""

import keyword
import operator
import re
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import fx

from workbench import nn
from workbench._graph.graph import Graph, Rules
from workbench._graph.node import Node, Op
from workbench._graph.store import Buffer
from workbench._interop.channels_first import ChannelsFirstView, broadcasting_shapes
from workbench._interop.moves import move_steps
from workbench._interop.torch.activations import ACTIVATIONS
from workbench._network.network import Network, traits_of
from workbench._network.predicting import graph_of
from workbench._notices import free_name
from workbench._ops.activations import SigmoidHead
from workbench._ops.linear import ConvTranspose
from workbench._ops.merge import Add, BroadcastAdd, Join, Multiply
from workbench._ops.norm import Scale
from workbench._ops.pool import Interpolate
from workbench._ops.reshape import Move, Rearrange
from workbench._ops.softmax import Softmax
from workbench._values import stock_class

# Their output is a new tensor that their backward pass does not read, so a ReLU may overwrite it.
_OVERWRITABLE = (nn.Dense, nn.Conv, nn.BatchNorm, Add)

TORCH = Rules[fx.Node]("PyTorch")
"""A rule takes (op, node, builder, *inputs), and returns the output, as nodes of the module's own graph."""


def export_network(network: Network) -> torch.nn.Module:
    """The network as a GraphModule, which unlike a class of ours can be loaded where only PyTorch is installed."""
    builder = _Builder(ChannelsFirstView(graph_of(network), network.params))
    graph = builder.view.graph
    x = builder.graph.placeholder("x")
    outputs = graph.propagate(x, lambda node, inputs: TORCH.apply(node, builder, *inputs))
    builder.graph.output(outputs[graph.output.name])
    module = fx.GraphModule(builder.root, builder.graph, "Network").eval()
    for name, tensor in builder.constants.items():  # They stay out of the state_dict, which must fit the original.
        module.register_buffer(name, tensor, persistent=False)
    for name in traits_of(network).frozen:
        module.get_submodule(builder.paths[name]).requires_grad_(False)
    return module


class _Builder:
    def __init__(self, view: ChannelsFirstView) -> None:
        self.view = view
        self.graph = fx.Graph()
        self.root = torch.nn.Module()
        self.constants: dict[str, torch.Tensor] = {}
        self.paths = _module_paths(view.graph)

    def call(self, node: Node, x: fx.Node, kind: str, *arguments: Any, **options: Any) -> fx.Node:
        """Pass x through a new module with the node's parameters. In `kind`, {} is the number of spatial axes."""
        rank = max(1, len(node.input_shape) - 1)
        if not hasattr(torch.nn, kind.format(rank)):
            raise ValueError(f"layer {node.name!r}: PyTorch has no {kind.removesuffix('{}d')} for {rank} spatial axes")
        with torch.device("meta"):  # There nothing is allocated, or drawn from the user's random generator.
            module = getattr(torch.nn, kind.format(rank))(*arguments, **options)
        state = {key: torch.from_numpy(array) for key, array in self.view.arrays(node).items()}
        if "running_mean" in state:
            state["num_batches_tracked"] = torch.tensor(0, device="cpu")
        module.load_state_dict(state, assign=True)
        self._install(self.paths[node.name], module)
        return self.graph.call_module(self.paths[node.name], (x,))

    def constant(self, array: NDArray[Any]) -> fx.Node:
        taken = {path.partition(".")[0] for path in self.paths.values()} | self.constants.keys()
        name = free_name("constant", taken.__contains__)
        self.constants[name] = torch.from_numpy(array)
        self.root.register_buffer(name, self.constants[name])
        return self.graph.get_attr(name)

    def _install(self, path: str, module: torch.nn.Module) -> None:
        parent = self.root
        *parents, leaf = path.split(".")
        for part in parents:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = parent.get_submodule(part)
        parent.add_module(leaf, module)


def _module_paths(graph: Graph) -> dict[str, str]:
    """Each layer's name as a path of attributes. torch.fx writes these into source code, so they must be harmless."""
    reserved = {False: set(dir(torch.nn.Module())), True: set(dir(fx.GraphModule(torch.nn.Module(), fx.Graph())))}

    def attribute(part: str, at_top: bool) -> str:
        part = re.sub(r"\W", "_", part, flags=re.ASCII) or "_"
        return f"{part}_" if keyword.iskeyword(part) or part in reserved[at_top] else part

    wanted = {
        node.name: ".".join(attribute(part, depth == 0) for depth, part in enumerate(node.name.split(".")))
        for node in graph.nodes
        if len(node.inputs) == 1 and not isinstance(node.op, Rearrange | Scale)
    }
    # A layer with parameters keeps its path, even where a function that it calls is named under it.
    parameter_prefixes = tuple(f"{path}." for name, path in wanted.items() if graph[name].parameter_shapes)
    wanted |= {
        name: path.replace(".", "_")
        for name, path in wanted.items()
        if path.startswith(parameter_prefixes) and not graph[name].parameter_shapes
    }
    taken = {path[: dot.start()] for path in wanted.values() for dot in re.finditer(r"\.", path)}
    paths = {}
    for name in sorted(wanted, key=lambda name: wanted[name] != name):
        paths[name] = free_name(wanted[name], taken.__contains__)
        taken.add(paths[name])
    return paths


def _window(node: Node, *left_out: str) -> dict[str, Any]:
    options = {
        "kernel_size": tuple(axis.kernel for axis in node.axes),
        "stride": tuple(axis.stride for axis in node.axes),
        "padding": tuple(axis.before for axis in node.axes),
        "dilation": tuple(axis.dilation for axis in node.axes),
    }
    return {key: sizes[0] if len(set(sizes)) == 1 else sizes for key, sizes in options.items() if key not in left_out}


@TORCH.register(nn.Dense)
def _dense(op: nn.Dense, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    return builder.call(node, x, "Linear", node.input_shape[-1], op.units, bias=op.bias)


@TORCH.register(nn.Conv)
def _conv(op: nn.Conv, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    window = _window(node)
    if any(axis.before != axis.after for axis in node.axes):
        sides = [side for axis in node.axes[::-1] for side in (axis.before, axis.after)]
        x = builder.graph.call_function(F.pad, (x, sides))
        window = _window(node, "padding")
    return builder.call(node, x, "Conv{}d", node.input_shape[-1], op.channels, **window, groups=op.groups, bias=op.bias)


@TORCH.register(ConvTranspose)
def _transposed_conv(op: ConvTranspose, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    window = _window(node)
    extras = [axis.before - axis.after for axis in node.axes]
    is_even = all(0 <= extra < axis.stride for extra, axis in zip(extras, node.axes, strict=True))
    if not is_even:
        window = _window(node, "padding")
        extras = [max(0, -axis.after) for axis in node.axes]
    options = {"output_padding": tuple(extras), "groups": op.groups, "bias": op.bias}
    y = builder.call(node, x, "ConvTranspose{}d", node.input_shape[-1], op.channels, **window, **options)
    crop = [-side for axis in node.axes[::-1] for side in (axis.before, max(0, axis.after))]
    return y if is_even else builder.graph.call_function(F.pad, (y, crop))


@TORCH.register(Scale)
def _scale(op: Scale, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    for operation, array in zip((operator.mul, operator.add), builder.view.arrays(node).values(), strict=True):
        by_channel = builder.constant(array.reshape(-1, *[1] * (len(node.input_shape) - 1)))
        x = builder.graph.call_function(operation, (x, by_channel))
    return x


@TORCH.register(nn.BatchNorm)
def _batch_norm(op: nn.BatchNorm, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    return builder.call(node, x, "BatchNorm{}d", node.input_shape[-1], eps=op.eps, momentum=op.momentum)


@TORCH.register(nn.MaxPool)
def _max_pool(op: nn.MaxPool, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    return builder.call(node, x, "MaxPool{}d", **_window(node), ceil_mode=op.ceil_mode)


@TORCH.register(nn.AvgPool)
def _average_pool(op: nn.AvgPool, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    if len(node.axes) == 3 and any(axis.size < axis.kernel for axis in node.axes):
        raise ValueError(
            f"layer {node.name!r}: PyTorch's AvgPool3d cannot take an input (shape {node.input_shape}) "
            f"that is smaller than kernel_size ({op.kernel_size}), even with padding"
        )
    window = _window(node, "dilation")
    return builder.call(node, x, "AvgPool{}d", **window, ceil_mode=op.ceil_mode, count_include_pad=op.count_include_pad)


@TORCH.register(nn.AdaptiveAvgPool, nn.AdaptiveMaxPool)
def _adaptive_pool(op: Op, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    return builder.call(node, x, stock_class(op).__name__ + "{}d", node.output_shape[:-1])


@TORCH.register(Interpolate)
def _interpolate(op: Interpolate, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    mode = ("linear", "bilinear", "trilinear")[len(node.input_shape) - 2]
    return builder.call(node, x, "Upsample", node.output_shape[:-1], mode=mode, align_corners=op.align_corners)


@TORCH.register(*ACTIVATIONS)
def _activation(op: Op, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    counterpart = ACTIVATIONS[stock_class(op)]
    (source,) = node.inputs
    options = {argument: getattr(op, field) for argument, field in counterpart.fields.items()}
    if isinstance(op, nn.ReLU):
        options["inplace"] = isinstance(source.op, _OVERWRITABLE) and builder.view.graph.readers[source.name] == [node]
    return builder.call(node, x, counterpart.module.__name__, **options)


@TORCH.register(SigmoidHead)
def _sigmoid_head(op: SigmoidHead, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    return builder.call(node, x, "Sigmoid")


@TORCH.register(Softmax)
def _softmax(op: Softmax, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    return builder.call(node, x, "LogSoftmax" if op.log else "Softmax", 1)


@TORCH.register(nn.Clip)
def _clip(op: nn.Clip, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    return builder.graph.call_function(torch.clamp, (x, op.low, op.high))


@TORCH.register(nn.PReLU)
def _prelu(op: nn.PReLU, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    return builder.call(node, x, "PReLU", *node.parameter_shapes[Buffer.WEIGHTS])


@TORCH.register(nn.Flatten, Rearrange)
def _move(op: Move, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    if isinstance(op, nn.Flatten):
        if not builder.view.is_flatten(node):
            x = builder.graph.call_method("permute", (x, 0, *range(2, len(node.input_shape) + 1), 1))
        return builder.call(node, x, "Flatten")
    rank = len(node.input_shape)
    for kind, values, axis in move_steps(node):
        if kind == "slice":
            x = builder.graph.call_function(operator.getitem, (x, (*[slice(None)] * axis, slice(*values))))
        elif kind == "pad":
            x = builder.graph.call_function(F.pad, (x, [0, 0] * (rank - axis) + values))
        elif kind == "gather":
            x = builder.graph.call_method("index_select", (x, axis, builder.constant(np.array(values, np.int64))))
        elif kind == "transpose":
            x = builder.graph.call_method("permute", (x, *values))
        else:
            x = builder.graph.call_method("reshape", (x, -1, *values))
            rank = len(values)
    return x


@TORCH.register(nn.Dropout)
def _dropout(op: nn.Dropout, node: Node, builder: _Builder, x: fx.Node) -> fx.Node:
    return builder.call(node, x, "Dropout{}d" if op.channels and len(node.input_shape) > 1 else "Dropout", op.rate)


@TORCH.register(Add, BroadcastAdd, Multiply)
def _merge(op: Op, node: Node, builder: _Builder, *inputs: fx.Node) -> fx.Node:
    operands = [
        x if shape is None else builder.graph.call_method("reshape", (x, -1, *shape))
        for x, shape in zip(inputs, broadcasting_shapes(node), strict=True)
    ]
    return builder.graph.call_function(operator.mul if isinstance(op, Multiply) else operator.add, tuple(operands))


@TORCH.register(Join)
def _join(op: Join, node: Node, builder: _Builder, *inputs: fx.Node) -> fx.Node:
    return builder.graph.call_function(torch.cat, (list(inputs), 1))
