"""Lets a kernel do a batch norm's work as it reads, so that the batch norm's own stage never runs."""

from functools import partial

from workbench._engines.native.lowering.activations import neutral_fields
from workbench._engines.native.packed import Fields
from workbench._engines.native.stages import Stage
from workbench._engines.native.tiles import Tiles
from workbench._graph.shapes import Shape
from workbench._graph.store import Floats
from workbench._kernels.layers.activations import CHEAP_KINDS, RELU, activate
from workbench._kernels.layers.norm import norm_gradient
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.program import KernelCall


def read_through_activation(x: Tiles, shape: Shape) -> Fields:
    """The arguments for a kernel that applies a scale, a shift and a cheap activation to what it reads."""
    fields = neutral_fields(shape[-1]) | {"x": x.buffer}
    source = x.source_for(activate, shape)
    return {name: source[name] for name in fields} if source and source["kind"] < CHEAP_KINDS else fields


def read_through_norm_gradient(grad: Tiles, shape: Shape) -> Fields:
    """The arguments for a kernel that can take a gradient through a batch norm as it reads."""
    source = grad.source_for(norm_gradient, shape)
    names = ("y", "grad", "gains", "means", "slopes", "offsets", "whole_sites", "last_lanes")
    return {name: source[name] for name in names} if source else {"grad": grad.buffer}


def _fuse_sums(call: KernelCall, sums: Floats) -> None:
    call.set(sums=sums, gradient_kind=call["kind"])
    if isinstance(call, Stage):
        call.sum_into(sums)


def gradient_of_read(call: KernelCall, x: Tiles, dx: Scratch) -> Tiles:
    """The gradient that a call writes of what it has read through an activation. It can go on through that too."""
    if call["x"] is x.buffer:
        return Tiles(dx, fuse_relu_gradient=lambda relu_output: call.set(gradient_kind=RELU))
    return Tiles(dx, fuse_sums=partial(_fuse_sums, call))
