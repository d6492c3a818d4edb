"""Follows a traced forward pass and rebuilds it as a chain of layers, with a residual wherever two chains are added."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from workbench import nn
from workbench._graph.shapes import Shape
from workbench._interop.channels_first import channels_last
from workbench._interop.torch.catalog import Operation
from workbench._interop.torch.layers import (
    BUILDERS,
    Call,
    Pairs,
    Unsupported,
    batch_norm_cautions,
    pad_pairs,
    tensors_of,
)


@dataclass(frozen=True, eq=False)
class Step:
    """One layer, and the operation it came from. A residual sum has branches in place of a layer."""

    origin: fx.Node
    layer: nn.Layer | None
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    branches: tuple["Chain", ...] = ()
    channels_last: bool = False  # A flatten that PyTorch made in our order.
    cautions: tuple[str, ...] = ()  # How it will train differently here.


Chain = tuple[Step, ...]


def walk(chain: Chain) -> Iterator[Step]:
    for step in chain:
        for branch in step.branches:
            yield from walk(branch)
        yield step


@dataclass(frozen=True, eq=False)
class Flow:
    """How a tensor follows from the input.

    Pads, permutes and partial reshapes are no layers, but a later operation may complete them into one: a pad and a
    convolution are a padded convolution. Until then `pending` holds the operation, and `shape` is still the chain's.
    """

    chain: Chain
    shape: Shape  # Channels-first, without the batch.
    pending: tuple[str, fx.Node] | None = None
    padding: Pairs = ()

    def then(self, step: Step, shape: Shape) -> "Flow":
        return Flow((*self.chain, step), shape)

    def require_settled(self, *, unless: str = "") -> None:
        if self.pending and self.pending[0] != unless:
            raise Unsupported(_UNFINISHED[self.pending[0]], self.pending[1])


_UNFINISHED = {
    "pad": "padding is supported only directly before a convolution",
    "permute": "a permutation is supported only to move the channels last, directly before a flatten",
    "reshape": "the only reshape supported is a flatten to (batch, features)",
}


def apply(node: fx.Node, operation: Operation, flow: Flow, source: torch.Tensor, result: torch.Tensor) -> Flow:
    """The flow after an operation with one data input. `source` and `result` are its real input and output."""
    shape = tuple(result.shape[1:])
    call = Call(operation.options, flow.shape[1:], shape[1:], flow.padding)
    match operation.kind:
        case "identity" | "clone":
            return flow
        case "reshape":
            return _reshape(node, flow, source, result)
        case "permute":
            return _permute(node, flow, source, result)
        case "mean":
            return _mean(node, flow, source, call)
        case "pad":
            flow.require_settled(unless="pad")
            pairs = pad_pairs(call)
            return dataclasses.replace(flow, pending=("pad", node), padding=pairs) if any(map(any, pairs)) else flow
        case "dropout" if not call["training"]:
            return flow
    flow.require_settled(unless="pad" if operation.kind == "conv" else "")
    if operation.rank is not None and operation.rank != len(flow.shape) - 1:
        expected = f"a channel axis and {operation.rank} spatial axes" if operation.rank else "one axis"
        raise Unsupported(f"each sample must have {expected} here, but has shape {flow.shape}")
    tensors = tensors_of(call)
    try:
        layer = BUILDERS[operation.kind](call)
        layer.output_shape(channels_last(flow.shape))
    except (TypeError, ValueError) as error:
        raise Unsupported(str(error)) from None
    cautions = batch_norm_cautions(call) if isinstance(layer, nn.BatchNorm) else ()
    return flow.then(Step(node, layer, tensors, cautions=cautions), shape)


def add(node: fx.Node, first: Flow, second: Flow) -> Flow:
    """Two chains run together up to where they fork; the rest of each is a branch."""
    first.require_settled()
    second.require_settled()
    if first.shape != second.shape:
        raise Unsupported(f"a residual sum needs equal shapes, not {first.shape} and {second.shape}")
    fork = 0
    while first.chain[fork : fork + 1] == second.chain[fork : fork + 1] != ():
        fork += 1
    branches = sorted((first.chain[fork:], second.chain[fork:]), key=len, reverse=True)
    return Flow(first.chain[:fork], first.shape).then(Step(node, None, branches=tuple(branches)), first.shape)


def _reshape(node: fx.Node, flow: Flow, source: torch.Tensor, result: torch.Tensor) -> Flow:
    if result.shape[:1] != source.shape[:1] or result.dtype != source.dtype:
        raise Unsupported(f"it changes the batch axis or the type: {tuple(source.shape)} to {tuple(result.shape)}")
    shape = tuple(result.shape[1:])
    if result.shape == source.shape:
        return flow
    permuted = flow.pending is not None and flow.pending[0] == "permute"
    flow.require_settled(unless="permute" if len(shape) == 1 and permuted else "reshape")
    if shape == flow.shape:
        return Flow(flow.chain, shape)
    if len(shape) == 1:
        return flow.then(Step(node, nn.Flatten(), channels_last=permuted), shape)
    return dataclasses.replace(flow, pending=flow.pending or ("reshape", node))


def _permute(node: fx.Node, flow: Flow, source: torch.Tensor, result: torch.Tensor) -> Flow:
    flow.require_settled()

    def same_view(other: torch.Tensor) -> bool:
        return (result.shape, result.stride()) == (other.shape, other.stride())

    if same_view(source):
        return flow
    if not same_view(source.movedim(1, -1)):
        raise Unsupported(_UNFINISHED["permute"])
    return dataclasses.replace(flow, pending=("permute", node))


def _mean(node: fx.Node, flow: Flow, source: torch.Tensor, call: Call) -> Flow:
    dims: Any = call["dim"]
    axes = {dim % source.ndim for dim in ([dims] if isinstance(dims, int) else dims or range(source.ndim))}
    whole = axes == set(range(2, source.ndim)) and source.shape[1] == flow.shape[0]
    flow.require_settled(unless="reshape" if whole and not call["keepdim"] else "")
    if min(axes) < 2 or not (whole or call["keepdim"]):
        raise Unsupported("a mean must be over all the spatial axes, or over some of them with keepdim=True")
    sizes = tuple(1 if whole or axis in axes else size for axis, size in enumerate(flow.shape[1:], 2))
    flow = flow.then(Step(node, nn.AdaptiveAvgPool(1 if whole else sizes)), (flow.shape[0], *sizes))
    return flow if call["keepdim"] else flow.then(Step(node, nn.Flatten()), flow.shape[:1])
