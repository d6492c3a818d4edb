"""The backward pass of a sparse convolution, which makes both gradients in one loop."""

from workbench._engines.native.lowering.matmul import banded_reads, forward_cycles, indirection_table, shard_count
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.sparse_matrix import SparseMatrix
from workbench._engines.native.stages import Stage
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.store import Buffer
from workbench._kernels.matmul.sparse_backward import EntrySums, SparseBackward, finish_entries, sparse_backward
from workbench._kernels.runtime.buffers import zeros
from workbench._kernels.runtime.processor import REGISTER
from workbench._kernels.runtime.program import KernelCall


def emit_sparse_backward(plan: BatchPlan, node: Node, matrix: SparseMatrix, x: Tiles, grad: Tiles) -> Tiles:
    """Emit the gradients of the weights and of the input, and return the input's."""
    geometry = matrix.geometry
    plan.phases[0].extend(matrix.before_backward())
    table = indirection_table(plan, grad.buffer, geometry.backward, matrix)
    sites = len(table.offsets)
    sums = zeros(shard_count(matrix, sites), matrix.capacity, REGISTER)
    dx = plan.buffer(node.input_shape)
    arguments = SparseBackward(
        *(x.buffer, dx, geometry.channels, table, geometry.taps),
        sums=sums,
        shard_bytes=sums[0].nbytes,
        sites=sites,
        **matrix.backward(),
    )
    cycles = 2 * forward_cycles(plan, matrix)
    reads = banded_reads(matrix, "x")
    stage = Stage(sparse_backward, arguments, cycles, reads=reads, writes="dx", shards=len(sums), prefetches=True)
    plan.emit(stage)
    grads = plan.allocate_gradient(node.name, Buffer.WEIGHTS)
    finishing = EntrySums(sums, len(sums), sums[0].nbytes, matrix.counts, matrix.transposed.entry_of, grads)
    plan.last_phases[1].append(KernelCall.split(finish_entries, finishing, cycles=sums.size / 4, most=matrix.capacity))
    return Tiles(dx, fuse_relu_gradient=lambda relu_output: stage.set(masks=True))
