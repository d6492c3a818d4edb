"""Batch norm and fixed scales."""

import math

import numpy as np

from workbench._engines.native.plan import MOST_SHARDS, NATIVE, BatchPlan, Lowered
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Floats
from workbench._kernels.layers import channelwise, norm
from workbench._kernels.runtime.buffers import zeros
from workbench._kernels.runtime.program import KernelCall
from workbench._ops.norm import BatchNorm, Scale, scale_and_shift

_NORM_BUFFERS = (Buffer.WEIGHTS, Buffer.BIAS, Buffer.RUNNING_MEAN, Buffer.RUNNING_VAR)


def _scaled(node: Node, plan: BatchPlan, x: Tiles, scales: Floats | None, shifts: Floats | None) -> Lowered:
    def emit(values: Tiles, shifts: Floats | None) -> Tiles:
        sites = plan.tiles * node.positions
        out = plan.buffer(node.output_shape)
        arguments = channelwise.Scaling(sites, node.input_shape[-1], values.buffer, out, scales, shifts)
        call = KernelCall.split(channelwise.scale, arguments, cycles=out.size / 3, most=sites)
        plan.emit(call)
        return Tiles(out, fuse_relu=lambda: call.set(fuse_relu=True))

    return emit(x, shifts), lambda grad, needs_input_grad: [emit(grad, None)]


@NATIVE.register(Scale)
def _scale(op: Scale, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    return _scaled(node, plan, x, *(plan.parameters.vector(node.name, key) for key in node.parameter_shapes))


@NATIVE.register(BatchNorm)
def _batch_norm(op: BatchNorm, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    if plan.training and not plan.trains(node):  # A frozen layer uses its running statistics, and keeps them.
        packed = {key: plan.parameters.all()[node.name, key] for key in _NORM_BUFFERS}
        terms = scale_and_shift(op, {key: vector.unpack(vector.values) for key, vector in packed.items()})
        return _scaled(node, plan, x, *(term.astype(np.float32) for term in terms))
    return _normalized(op, node, plan, x)


def _normalized(op: BatchNorm, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    channels = node.input_shape[-1]
    sites = plan.tiles * node.positions
    count = plan.batch * node.positions if plan.training else 0
    if count == 1:
        raise ValueError(
            f"layer {node.name!r} needs more than one value per channel to train: use a batch of 2 or more"
        )
    shards = min(sites, MOST_SHARDS)
    cycles = 20 * sites * channels
    sums = zeros(shards, channels, 2, dtype=np.float64)
    terms = zeros(channels, norm.TERMS)
    scale, shift, mean, variance = (plan.parameters.vector(node.name, key) for key in _NORM_BUFFERS)
    settings = np.array([op.momentum, op.eps])
    inverse_deviations = np.zeros(channels)
    statistics = norm.Statistics(
        channels, count, sums, shards, x.buffer, scale, shift, mean, variance, settings, terms, inverse_deviations
    )
    arguments = norm.Normalize(
        x.buffer, sites, math.prod(node.input_shape[:-1]), channels, plan.batch, terms, sums=sums
    )

    y = plan.buffer(node.output_shape)
    if plan.training:
        plan.emit(KernelCall(norm.channel_sums, arguments, shards, cycles))
        plan.emit(KernelCall(norm.compute_terms, statistics))
    else:
        plan.phases[0].append(KernelCall(norm.compute_terms, statistics._replace(x=None)))
    forward = KernelCall.split(norm.apply_terms, arguments._replace(out=y), cycles=cycles, most=sites)
    plan.emit(forward)

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        scale_grads, shift_grads = (plan.allocate_gradient(node.name, key) for key in (Buffer.WEIGHTS, Buffer.BIAS))
        plan.emit(KernelCall(norm.channel_sums, arguments._replace(grad=grad.buffer), shards, cycles))
        plan.emit(KernelCall(norm.compute_terms, statistics._replace(scale_grads=scale_grads, shift_grads=shift_grads)))
        if not needs_input_grad:
            return []
        dx = plan.buffer(node.input_shape)
        plan.emit(
            KernelCall.split(norm.apply_terms, arguments._replace(grad=grad.buffer, out=dx), cycles=cycles, most=sites)
        )
        return [Tiles(dx)]

    return Tiles(y, fuse_relu=lambda: forward.set(fuse_relu=True)), backward
