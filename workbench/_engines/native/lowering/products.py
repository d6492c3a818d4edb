"""The product of a matrix and tiles: which kernel computes it, and how the threads share it."""

import math

import numpy as np

from workbench._engines.native.packed import Fields, Matrix
from workbench._engines.native.plan import Plan
from workbench._engines.native.shortcuts import MOST_TERMS
from workbench._engines.native.wiring import Reads
from workbench._graph.shapes import OUTSIDE
from workbench._kernels.matmul import sparse_input
from workbench._kernels.matmul.linear import Product
from workbench._kernels.runtime.buffers import AddressTable, Scratch, zeros
from workbench._kernels.runtime.processor import HAS_AVX512, LANES, REGISTER, ROW_BYTES
from workbench._kernels.runtime.program import Call, task_count
from workbench._kernels.runtime.threads import thread_count
from workbench._kernels.simd.nonzeros import SIFTINGS

_MOST_ROWS = 512
"""The most output rows of a task. Every panel adds to them, so they should stay in the second-level cache."""
_FEWEST_SIFTED_ROWS = 64
_SIFTED_PERCENT = 35 if HAS_AVX512 else 80
"""The percentage of nonzeros in x at which their product, each with its own loads, is as slow as the dense one."""
_ROWS_A_LISTING = 22
"""The number of dense rows whose product takes as long as compressing x."""


def sources_of(plan: Plan, matrix: Matrix, buffer: Scratch, reads: Reads) -> AddressTable:
    """For each site and tap, the address of the pixel that it reads in its own tile."""
    inside = np.tile(reads.positions != OUTSIDE, (plan.tiles, 1))
    tile_starts = np.arange(plan.tiles, dtype=np.int64) * (4 * buffer.size // plan.tiles)
    offsets = np.add.outer(tile_starts, reads.positions * (reads.channels * ROW_BYTES)).reshape(inside.shape)
    return AddressTable(buffer, offsets * inside - matrix.shifts(reads), inside, zeros(reads.channels, LANES))


def forward_cycles(plan: Plan, matrix: Matrix) -> float:
    """An estimate of the cycles that a layer's product takes for one batch."""
    return plan.tiles * matrix.wiring.output_positions * (matrix.entries + 4 * matrix.wiring.rows) * 40 / REGISTER


def product_of(plan: Plan, matrix: Matrix, sources: AddressTable, y: Scratch, rows: int, fields: Fields) -> Product:
    subtotals = Scratch(y.size) if matrix.mask.size // rows > MOST_TERMS else None
    fields = fields | {"skips_zeros": plan.training and not plan.inspect and subtotals is None and rows >= 32}
    sites, taps = sources.offsets.shape
    return Product(sources, taps, y, sites, rows, 1, padding=sources.outside, subtotals=subtotals, **fields)


def _shared_out(product: Product, tasks: int, by_rows: bool) -> tuple[int, int]:
    """The numbers of ranges into which to split the sites and the rows. Too few sites to share are split by rows."""
    if by_rows:
        parts = 1
    elif product.sites >= 4 * tasks:
        parts = tasks
    else:
        parts = math.gcd(product.sites, tasks)
    blocks = tasks // parts
    return parts, min(product.rows, blocks * math.ceil(product.rows / blocks / _MOST_ROWS))


def product_call(plan: Plan, matrix: Matrix, product: Product, by_rows: bool = False) -> Call:
    cycles = forward_cycles(plan, matrix)
    parts, blocks = _shared_out(product, task_count(cycles, product.sites * math.ceil(product.rows / 6)), by_rows)
    return Call(matrix.product, product._replace(blocks=blocks), parts * blocks, cycles)


def sifted_call(plan: Plan, matrix: Matrix, product: Product, by_rows: bool, *, spares_input: bool) -> Call:
    """The call of a product that skips the zeros of x, or of the plain product if the rows are too few.

    Each task compresses x for itself. So there is one for each thread, and it must have enough rows to repay that.
    """
    cycles = forward_cycles(plan, matrix)
    tasks = task_count(cycles, thread_count())
    parts, blocks = _shared_out(product, tasks, by_rows and product.rows >= tasks * _FEWEST_SIFTED_ROWS)
    if product.rows < blocks * _FEWEST_SIFTED_ROWS:
        return product_call(plan, matrix, product, by_rows)
    own = sparse_input.scratch_floats(math.ceil(product.rows / blocks))
    product = product._replace(
        blocks=blocks,
        in_full=matrix.product.address,
        most_percent=int(_SIFTED_PERCENT * (0.9 - _ROWS_A_LISTING * blocks / product.rows)),
        origins=plan.feed.origins_of(product.sources.scratch),
        orders=SIFTINGS,
        scratch=Scratch(own * parts * blocks),
        scratch_bytes=4 * own,
    )
    if spares_input:
        plan.feed.spared_below = product.most_percent
    return Call(sparse_input.sifted_product, product, parts * blocks, cycles)
