"""A depthwise convolution, which takes over the work of the batch norms on both sides of it."""

from workbench._engines.native.depthwise_blocks import blocks_of
from workbench._engines.native.geometry import ConvGeometry
from workbench._engines.native.lowering.fused_reads import (
    gradient_of_read,
    read_through_activation,
    read_through_norm_gradient,
)
from workbench._engines.native.packed import Fields, Matrix
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.stages import MOST_SHARDS, MOST_TASKS_PER_THREAD
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.store import Floats
from workbench._kernels.depthwise.backward import depthwise_gradient
from workbench._kernels.depthwise.forward import depthwise
from workbench._kernels.depthwise.turns import Depthwise
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.processor import HAS_AVX512, ROW_BYTES
from workbench._kernels.runtime.program import KernelCall, task_count
from workbench._kernels.runtime.threads import thread_count

_MOST_IN_GROUP = 4 if HAS_AVX512 else 16
"""Sixteen channels of a position fill a page, which is then visited only once. AVX-512 multiplies so quickly that it
gains more from rings that stay in the first-level cache."""
_GROUP_BYTES = 2**17
"""The most bytes in the rings of a group, which should stay in the second-level cache."""


def is_depthwise(geometry: ConvGeometry) -> bool:
    return 1 < geometry.groups == geometry.channels == geometry.rows


def _shards(plan: BatchPlan) -> int:
    return min(plan.tiles, MOST_SHARDS)


def _emit(plan: BatchPlan, matrix: Matrix, fields: Fields, *, backward: bool) -> KernelCall:
    geometry = matrix.geometry
    blocks = blocks_of(geometry, backward=backward, in_order=not backward and (plan.inspect or not plan.training))
    cycles = plan.tiles * geometry.channels * (1 + backward) * (200 * len(blocks.table) + 50 * len(blocks.links))
    shards = _shards(plan)
    most_tasks = min(MOST_TASKS_PER_THREAD * thread_count(), shards * geometry.channels)
    parts = -(-task_count(cycles, most_tasks) // shards)
    fields = plan.idle_lanes(geometry.output_positions) | fields
    space_bytes = blocks.ring + blocks.ring_rows * ROW_BYTES
    group = min(max(2, _GROUP_BYTES // space_bytes), _MOST_IN_GROUP)
    entries = matrix.forward()
    arguments = Depthwise(
        tiles=plan.tiles,
        channels=geometry.channels,
        parts=parts,
        input_positions=geometry.input_positions,
        output_positions=geometry.output_positions,
        taps=geometry.taps,
        blocks=blocks.table,
        block_count=len(blocks.table),
        spacing=blocks.spacing,
        links=blocks.links,
        tap_places=blocks.tap_places,
        group=group,
        scratch=Scratch(shards * parts * group * space_bytes // 4),
        space_bytes=space_bytes,
        ring=blocks.ring,
        ring_rows=blocks.ring_rows,
        starts=entries["starts"],
        tap_of=entries["tap_of"],
        values=matrix.values,
        **fields,
    )
    kernel = depthwise_gradient if backward else depthwise
    call = KernelCall(kernel, arguments, shards * parts, cycles)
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
    matrix = plan.parameters.matrices[node.name]
    call = _emit(plan, matrix, fields, backward=True)
    if dx.size == grad.buffer.size and blocks_of(matrix.geometry, backward=True, in_order=False).reads_before_writing:
        call.overwrites = [(dx, fields["grad"])]
    return [gradient_of_read(call, x, dx)] if needs_input_grad else []
