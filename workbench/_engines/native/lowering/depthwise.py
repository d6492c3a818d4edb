"""A depthwise convolution, which takes over the work of the batch norms on both sides of it."""

from functools import lru_cache

import numpy as np

from workbench._engines.native.geometry import ConvGeometry
from workbench._engines.native.lowering.fused_reads import (
    gradient_of_read,
    read_through_activation,
    read_through_norm_gradient,
)
from workbench._engines.native.packed import Fields, Matrix
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.stages import MOST_SHARDS
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE
from workbench._graph.store import Floats
from workbench._kernels.matmul import depthwise
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.runtime.program import KernelCall, task_count
from workbench._kernels.runtime.threads import thread_count


def is_depthwise(geometry: ConvGeometry) -> bool:
    return 1 < geometry.groups == geometry.channels == geometry.rows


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
    space_bytes = depthwise.space_bytes(links["ring_rows"], geometry.taps)
    blocks = -(-task_count(cycles, min(2 * thread_count(), shards * geometry.channels)) // shards)
    fields = {"whole_sites": plan.batch // LANES * geometry.output_positions, "last_lanes": plan.batch % LANES} | fields
    entries = matrix.forward()
    arguments = depthwise.Depthwise(
        tiles=plan.tiles,
        channels=geometry.channels,
        blocks=blocks,
        input_positions=geometry.input_positions,
        output_positions=geometry.output_positions,
        taps=geometry.taps,
        scratch=Scratch(shards * blocks * depthwise.GROUP * space_bytes // 4),
        space_bytes=space_bytes,
        starts=entries["starts"],
        tap_of=entries["tap_of"],
        values=matrix.values,
        **links,
        **fields,
    )
    kernel = depthwise.depthwise_gradient if backward else depthwise.depthwise
    call = KernelCall(kernel, arguments, shards * blocks, cycles)
    plan.emit(call)
    return call


def emit_depthwise(plan: BatchPlan, node: Node, matrix: Matrix, x: Tiles, bias: Floats | None) -> Tiles:
    y = plan.buffer(node.output_shape)
    fields = read_through_activation(x, node.input_shape) | {"out": y, "bias": bias}
    call = _emit(plan, matrix, fields, backward=False)
    return Tiles(y, fuse_relu=lambda: call.set(fuse_relu=True), fuse_sums=call.set)


def depthwise_backward(plan: BatchPlan, node: Node, x: Tiles, grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
    dx = plan.buffer(node.input_shape)
    fields = read_through_activation(x, node.input_shape) | read_through_norm_gradient(grad, node.output_shape)
    fields["out"] = dx if needs_input_grad else None
    if plan.trains(node):
        fields |= plan.gradient_fields(node, grad, _shards(plan))
    call = _emit(plan, plan.parameters.matrices[node.name], fields, backward=True)
    # The ring has taken each row of the output's gradient before the same row of the input's is written.
    positions = np.arange(node.positions)
    if dx.size == grad.buffer.size and (call["stops"][:, 1] > positions).all():
        call.overwrites = [(dx, fields["grad"])]
    return [gradient_of_read(call, x, dx)] if needs_input_grad else []
