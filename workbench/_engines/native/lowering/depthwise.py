"""A depthwise convolution, which takes over the work of the batch norms on both sides of it."""

from functools import lru_cache

import numpy as np

from workbench._engines.native.geometry import ConvGeometry
from workbench._engines.native.lowering.activations import read_through_activation
from workbench._engines.native.packed import Fields, Matrix
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.stages import MOST_SHARDS
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE
from workbench._graph.store import Floats
from workbench._kernels.layers.activations import RELU
from workbench._kernels.layers.norm import norm_gradient
from workbench._kernels.matmul import depthwise
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.runtime.program import KernelCall, task_count


def is_depthwise(geometry: ConvGeometry) -> bool:
    return 1 < geometry.groups == geometry.channels == geometry.rows and geometry.taps <= depthwise.MOST_TAPS


@lru_cache(maxsize=64)
def _links(geometry: ConvGeometry, *, backward: bool) -> Fields:
    """The links, and a ring that is just long enough to keep each row until its last reader."""
    sources = (geometry.backward if backward else geometry.forward).positions
    needed = np.maximum.accumulate(sources.max(axis=1) + 1)
    if backward:
        needed[-1] = geometry.output_positions  # The bias has a gradient even from outputs that read only padding.
    positions, taps = np.nonzero(sources != OUTSIDE)
    rows = sources[positions, taps]
    ring_rows = 1 << int((needed[positions] - rows).max(initial=1) - 1).bit_length()
    stops = np.column_stack([positions.searchsorted(np.arange(len(sources)), "right"), needed])
    links = np.column_stack([taps * depthwise.TAP_BYTES, rows % ring_rows * ROW_BYTES])
    return {"stops": stops.astype(np.int32), "links": links.astype(np.int32), "ring_rows": ring_rows}


def _shards(plan: BatchPlan) -> int:
    return min(plan.tiles, MOST_SHARDS)


def _emit(plan: BatchPlan, matrix: Matrix, fields: Fields, *, backward: bool) -> KernelCall:
    geometry = matrix.geometry
    links = _links(geometry, backward=backward)
    cycles = plan.tiles * geometry.channels * (1 + backward) * (40 * len(links["stops"]) + 5 * len(links["links"]))
    shards = _shards(plan)
    blocks = -(-task_count(cycles, shards * geometry.channels) // shards)
    arguments = depthwise.Depthwise(
        *(plan.tiles, geometry.channels, blocks, geometry.input_positions, geometry.output_positions, geometry.taps),
        rings=Scratch(shards * blocks * (links["ring_rows"] + 1) * LANES),
        batch=plan.batch,
        **{name: value for name, value in matrix.forward().items() if name in ("starts", "tap_of", "values")},
        **links,
        **fields,
    )
    call = KernelCall(depthwise.depthwise_gradient if backward else depthwise.depthwise, arguments, shards * blocks, cycles)
    plan.emit(call)
    return call


def emit_depthwise(plan: BatchPlan, node: Node, matrix: Matrix, x: Tiles, bias: Floats | None) -> Tiles:
    y = plan.buffer(node.output_shape)
    fields = read_through_activation(x, node.input_shape) | {"out": y, "bias": bias}
    call = _emit(plan, matrix, fields, backward=False)
    return Tiles(y, fuse_relu=lambda: call.set(fuse_relu=True), fuse_sums=call.set)


def depthwise_backward(plan: BatchPlan, node: Node, x: Tiles, grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
    dx = plan.buffer(node.input_shape)
    fields = read_through_activation(x, node.input_shape) | {"out": dx if needs_input_grad else None, "grad": grad.buffer}
    if (source := grad.source) is not None and source.kernel is norm_gradient and source["channels"] == node.output_shape[-1]:
        fields |= {"y": source["x"]} | {name: source[name] for name in ("grad", "gains", "means", "slopes", "offsets")}
    if plan.trains(node):
        fields |= plan.gradient_fields(node, _shards(plan))
    call = _emit(plan, plan.parameters.matrices[node.name], fields, backward=True)
    if not needs_input_grad:
        return []
    if fields["x"] is x.buffer:
        return [Tiles(dx, fuse_relu_gradient=lambda relu_output: call.set(gradient_kind=RELU))]
    return [Tiles(dx, fuse_sums=lambda sums: call.set(sums=sums, gradient_kind=fields["kind"]))]
