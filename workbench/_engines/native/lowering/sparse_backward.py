"""The backward pass of a sparse convolution, which makes both gradients in one loop."""

from workbench._engines.native.lowering.fused_reads import gradient_of_read, read_through_activation
from workbench._engines.native.lowering.matmul import banded_reads, forward_cycles, indirection_table, shard_count
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.sparse_matrix import SparseMatrix
from workbench._engines.native.stages import Stage
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.store import Buffer
from workbench._kernels.matmul.sparse_backward import SparseBackward, sparse_backward
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.processor import REGISTER


def emit_sparse_backward(plan: BatchPlan, node: Node, matrix: SparseMatrix, x: Tiles, grad: Tiles) -> Tiles:
    """Emit the gradients of the weights and of the input, and return the input's."""
    geometry = matrix.geometry
    plan.phases[0].extend(matrix.before_backward())
    table = indirection_table(plan, grad.buffer, geometry.backward, matrix)
    sites = len(table.offsets)
    grads = plan.allocate_gradient(node.name, Buffer.WEIGHTS, shard_count(matrix, sites))
    dx = plan.buffer(node.input_shape)
    spacing = node.axes[-1].stride if matrix.sites_at_once > 1 and node.axes else 1
    fields = read_through_activation(x, node.input_shape)
    arguments = SparseBackward(
        dx=dx,
        channels=geometry.channels,
        indirection=table,
        taps=geometry.taps,
        spacing=spacing,
        counts=matrix.counts,
        entry_of=matrix.transposed.entry_of,
        products=Scratch(matrix.capacity * REGISTER),
        grads=grads,
        shard_bytes=grads[0].nbytes,
        sites=sites,
        activates=fields["x"] is not x.buffer,
        **fields,
        **matrix.backward(),
    )
    stage = Stage(
        *(sparse_backward, arguments, 2 * forward_cycles(plan, matrix)),
        reads=banded_reads(matrix, "x"),
        writes="dx",
        shards=len(grads),
        site_multiple=spacing * matrix.sites_at_once,
        private=("products",),
        prefetches=geometry.channels / matrix.sites_at_once,
    )
    plan.emit(stage)
    return gradient_of_read(stage, x, dx)
