"""The product of a matrix and tiles: which kernel computes it, and how the threads share it."""

import math

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.dense_matrix import DenseMatrix
from workbench._engines.native.fusion import MOST_TERMS
from workbench._engines.native.geometry import TapTable
from workbench._engines.native.packed import Fields, Matrix
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.sparse_matrix import SparseMatrix
from workbench._engines.native.stages import MOST_SHARDS, MOST_SITES_PER_SHARD, Stage
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE
from workbench._graph.store import Buffer, Floats
from workbench._kernels.matmul import sparse_input
from workbench._kernels.matmul.arguments import Matmul
from workbench._kernels.matmul.nonzero_lists import PART
from workbench._kernels.optimizer import reorder
from workbench._kernels.runtime.buffers import AddressTable, Scratch, zeros
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.runtime.program import KernelCall, task_count
from workbench._kernels.runtime.threads import thread_count

_MOST_ROWS = 512
"""The most output rows of a task. Every panel adds to them, so they should stay in the second-level cache."""
_FEWEST_BANDED_SITES = 32
_MOST_SHARDED_WEIGHTS = 2**19
"""The most weights in all the shards of a gradient. A shard keeps a tile's activations in one core's cache, which saves
a third of a small sparse step, but it costs a copy of the gradient."""
_FEWEST_SPARSE_INPUT_ROWS = 64
_BREAK_EVEN_PERCENT = 80
"""The percentage of nonzeros in x at which their product, each with its own loads, is as slow as the dense one."""
_LISTING_COST_IN_ROWS = 22
"""The number of dense rows whose product takes as long as listing the nonzeros of x."""


def indirection_table(plan: BatchPlan, buffer: Scratch, reads: TapTable, matrix: Matrix | None = None) -> AddressTable:
    """For each site and tap, the address of the pixel that it reads in its own tile, as that matrix wants it."""
    inside = np.tile(reads.positions != OUTSIDE, (plan.tiles, 1))
    tile_starts = np.arange(plan.tiles, dtype=np.int64) * (4 * buffer.size // plan.tiles)
    offsets = np.add.outer(tile_starts, reads.positions * (reads.channels * ROW_BYTES)).reshape(inside.shape)
    shifts = matrix.shifts(reads) if matrix else 0
    nearest = offsets.min(axis=1, where=inside, initial=4 * buffer.size)
    farthest = (offsets + reads.channels * ROW_BYTES).max(axis=1, where=inside, initial=0)
    return AddressTable(buffer, offsets * inside - shifts, inside, zeros(reads.channels, LANES), nearest, farthest)


def forward_cycles(plan: BatchPlan, matrix: Matrix) -> float:
    """An estimate of the cycles that a layer's product takes for one batch."""
    return plan.tiles * matrix.geometry.output_positions * (matrix.entries + 4 * matrix.geometry.rows) * 40 / REGISTER


def shard_count(matrix: Matrix, sites: int, chunk: int = DenseMatrix.chunk) -> int:
    """The number of shards of a weight gradient: a power of two, with at least a chunk of sites in each."""
    most = max(1, min(MOST_SHARDS, sites // chunk, _MOST_SHARDED_WEIGHTS // matrix.mask.size))
    if sites > most * MOST_SITES_PER_SHARD:
        # As many shards as sites in each, but in no more memory than the output's gradient takes.
        most = max(most, min(math.isqrt(sites), sites * LANES // matrix.geometry.columns))
    return 1 << most.bit_length() - 1


def reordered_weights(plan: BatchPlan, matrix: Matrix, index_of: NDArray[np.int32], size: int) -> Floats:
    """An array of that size, to which each step copies the live weights. `index_of` has every weight's place."""
    weights = zeros(size)
    copy = reorder.Reorder(matrix.values, matrix.counts, matrix.flat, index_of, weights, size)
    plan.phases[0].append(KernelCall(reorder.reorder_weights, copy, cycles=2 * matrix.entries))
    return weights


def reordered_gradient(plan: BatchPlan, node: Node, index_of: NDArray[np.int32], size: int, shards: int) -> Floats:
    """The shards of a layer's weight gradient in such an order, which each step adds up and packs."""
    matrix = plan.parameters.matrices[node.name]
    grads = zeros(shards, size)
    packed = plan.allocate_gradient(node.name, Buffer.WEIGHTS)
    copy = reorder.Reorder(packed, matrix.counts, matrix.flat, index_of, grads, size, shards)
    adding, packing = plan.last_phases
    if shards > 1:
        adding.append(KernelCall.split(reorder.add_shards, copy, cycles=grads.size / 4, most=size // REGISTER))
    packing.append(KernelCall.split(reorder.pack_gradients, copy, cycles=2 * matrix.entries, most=matrix.entries))
    return grads


def banded_reads(matrix: Matrix, *names: str) -> tuple[str, ...]:
    """The arguments of which a band reads only its own sites: those, and the table if the layer is pointwise."""
    return (*names, "indirection") if matrix.geometry.is_pointwise else names


def matmul_arguments(
    plan: BatchPlan, matrix: Matrix, indirection: AddressTable, y: Scratch, rows: int, fields: Fields
) -> Matmul:
    subtotals = Scratch(y.size) if matrix.mask.size // rows > MOST_TERMS else None
    fields = fields | {"skips_zeros": plan.training and not plan.inspect and subtotals is None and rows >= 32}
    sites, taps = indirection.offsets.shape
    return Matmul(indirection, taps, y, sites, rows, 1, padding=indirection.outside, subtotals=subtotals, **fields)


def _partition(matmul: Matmul, tasks: int, by_rows: bool) -> tuple[int, int]:
    """The numbers of ranges into which to split the sites and the rows. Too few sites to share are split by rows."""
    if by_rows:
        parts = 1
    elif matmul.sites >= 4 * tasks:
        parts = tasks
    else:
        parts = math.gcd(matmul.sites, tasks)
    blocks = tasks // parts
    return parts, min(matmul.rows, blocks * math.ceil(matmul.rows / blocks / _MOST_ROWS))


def goes_by_tiles(plan: BatchPlan, sites: int) -> bool:
    """Whether each thread can take whole tiles through several Dense layers, and not wait for the others in between."""
    return sites == plan.tiles and thread_count() > 1 and sites % thread_count() == 0


def matmul_call(plan: BatchPlan, matrix: Matrix, matmul: Matmul, by_rows: bool = False) -> KernelCall:
    cycles = forward_cycles(plan, matrix)
    by_tiles = isinstance(matrix, SparseMatrix) and not by_rows and goes_by_tiles(plan, matmul.sites)
    if (by_tiles or matmul.sites >= _FEWEST_BANDED_SITES) and matmul.rows <= _MOST_ROWS:
        reads = banded_reads(matrix, "relu_output")
        return Stage(
            *(matrix.matmul, matmul, cycles),
            reads=reads,
            writes="y",
            site_multiple=matrix.sites_at_once,
            prefetches=matrix.product_prefetches(matmul),
        )
    parts, blocks = _partition(matmul, task_count(cycles, matmul.sites * math.ceil(matmul.rows / 6)), by_rows)
    return KernelCall(matrix.matmul, matmul._replace(blocks=blocks), parts * blocks, cycles)


def sparse_input_call(
    plan: BatchPlan, matrix: Matrix, matmul: Matmul, by_rows: bool, *, may_skip_packing: bool
) -> KernelCall:
    """The call of a product that skips the zeros of x, or of the plain product if the rows are too few.

    Each task lists those nonzeros for itself. So each thread has one, with enough rows to repay that.
    """
    cycles = forward_cycles(plan, matrix)
    tasks = task_count(cycles, thread_count())
    parts, blocks = _partition(matmul, tasks, by_rows and matmul.rows >= tasks * _FEWEST_SPARSE_INPUT_ROWS)
    if matmul.rows < blocks * _FEWEST_SPARSE_INPUT_ROWS:
        return matmul_call(plan, matrix, matmul, by_rows)
    scratch_floats = sparse_input.scratch_floats(PART * math.ceil(matmul.rows / PART / blocks))
    matmul = matmul._replace(
        blocks=blocks,
        row_multiple=PART,
        dense_kernel=matrix.matmul.address,
        max_density_percent=int(_BREAK_EVEN_PERCENT * (0.9 - _LISTING_COST_IN_ROWS * blocks / matmul.rows)),
        sample_table=plan.loader.sample_table_of(matmul.indirection.scratch),
        scratch=Scratch(scratch_floats * parts * blocks),
        scratch_bytes=4 * scratch_floats,
    )
    if may_skip_packing:
        plan.loader.skips_packing_below = matmul.max_density_percent
    return KernelCall(sparse_input.sparse_input_matmul, matmul, parts * blocks, cycles)
