"""Batch norm and fixed scales, each fused with any activation behind it."""

import numpy as np

from workbench._engines.native.fusion import only_reader
from workbench._engines.native.lowering.activations import FUNCTIONS, emit_activation, emit_gradient, kernel_function
from workbench._engines.native.packed import Fields
from workbench._engines.native.plan import NATIVE, BatchPlan, Lowered
from workbench._engines.native.stages import fewest_shards
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Floats
from workbench._kernels.layers import norm
from workbench._kernels.runtime.buffers import zeros
from workbench._kernels.runtime.program import KernelCall
from workbench._ops.norm import BatchNorm, Scale, scale_and_shift
from workbench._values import stock_class

_NORM_BUFFERS = (Buffer.WEIGHTS, Buffer.BIAS, Buffer.RUNNING_MEAN, Buffer.RUNNING_VAR)


def _fuse_activation(plan: BatchPlan, node: Node) -> Fields:
    """Take over the activation that alone reads a node, if there is one, and return its arguments."""
    reader = only_reader(plan.graph, node)
    if plan.inspect or reader is None or stock_class(reader.op) not in FUNCTIONS or plan.is_head(reader):
        return {}
    plan.fused.add(reader.name)
    return kernel_function(reader.op)


def _scaled(node: Node, plan: BatchPlan, x: Tiles, scales: Floats | None, shifts: Floats | None) -> Lowered:
    function = _fuse_activation(plan, node)
    terms = {"scales": scales, "shifts": shifts}

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        grad = emit_gradient(plan, node, x, grad, function | terms) if function else grad
        return [emit_activation(plan, node, grad, {"scales": scales})]

    return emit_activation(plan, node, x, function | terms, lazy=True), backward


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


def _terms_call(statistics: norm.Statistics) -> KernelCall:
    cycles = 8 * statistics.channels * statistics.shards
    return KernelCall.split(norm.compute_terms, statistics, cycles=cycles, most=statistics.channels // 16)


def _normalized(op: BatchNorm, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    shape = node.input_shape
    channels = shape[-1]
    count = plan.batch * node.positions if plan.training else 0
    if count == 1:
        raise ValueError(
            f"layer {node.name!r} needs more than one value per channel to train: use a batch of 2 or more"
        )
    shards = fewest_shards(plan.tiles * node.positions)
    moments = zeros(shards, channels, 2)
    centres = zeros(shards, channels)
    counts = zeros(shards, norm.COUNT_PITCH, dtype=np.int64)
    means, gains, slopes, offsets = zeros(4, channels)
    scale, shift, mean, variance = (plan.parameters.vector(node.name, key) for key in _NORM_BUFFERS)
    settings = np.array([op.momentum, op.eps])
    statistics = norm.Statistics(
        channels,
        count,
        moments,
        centres,
        counts,
        shards,
        scale,
        mean,
        variance,
        settings,
        means,
        gains,
        np.zeros(channels),
    )
    arguments = norm.Normalize(x.buffer, **plan.idle_lanes(node.positions))
    if plan.training:
        gathered: Fields = {"sums": moments, "shard_centres": centres, "counts": counts}
        if x.fuse_sums and node.inputs[0].weight_count:
            x.fuse_sums(**gathered)
        else:
            plan.emit_rows(norm.gather_moments, arguments._replace(**gathered), shape, reads=("y",)).sum_into(moments)
        plan.emit(_terms_call(statistics))
    else:
        plan.phases[0].append(KernelCall(norm.compute_terms, statistics))
    fields = _fuse_activation(plan, node) | {"centres": means, "scales": gains, "shifts": shift}

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        sums = zeros(shards, channels, 2)
        grad = emit_gradient(plan, node, x, grad, fields, sums)
        scale_grads, shift_grads = (plan.allocate_gradient(node.name, key) for key in (Buffer.WEIGHTS, Buffer.BIAS))
        results: Fields = {"scale_grads": scale_grads, "shift_grads": shift_grads}
        terms: Fields = {"gains": gains, "means": means, "slopes": slopes, "offsets": offsets}
        plan.emit(_terms_call(statistics._replace(sums=sums, **results, **terms)))
        if not needs_input_grad:
            return []
        dx = plan.buffer(shape)
        applying = arguments._replace(grad=grad.buffer, out=dx, **terms)
        stage = plan.emit_rows(norm.norm_gradient, applying, shape, reads=("y", "grad"), writes="out", lazy=True)
        return [Tiles(dx, source=stage)]

    return emit_activation(plan, node, x, fields, lazy=True), backward
