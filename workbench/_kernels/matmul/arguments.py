"""The arguments that the dense and sparse matrix kernels share, and how a task finds its part of them.

Both treat Dense and Conv as one indirect matrix product. At each site the output's rows are a matrix times the rows
under the window. The indirection table gives, for each site and tap, the address of the pixel under the tap, or of
zeros for padding. Dense has one position and one tap. The input's gradient is the same product, transposed.
"""

from typing import NamedTuple

from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.memory import Address, split_range
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.vectors import full, load, store

_PANELS_PER_SUBTOTAL = 8


class Matmul(NamedTuple):
    """The arguments of y = matrix @ x + bias. A task is a range of sites and one of `blocks` ranges of rows."""

    indirection: Address  # int64 (site, tap)
    taps: int
    y: Address
    sites: int
    rows: int
    blocks: int
    values: Address
    tap_of: Address  # int32, for each column (dense) or entry (sparse)
    offset_of: Address  # int32 likewise: bytes from the tap's pixel
    bias: Address = None
    fuse_relu: int = False
    relu_output: Address = None  # shaped like y, which is zeroed where this is not positive: a ReLU's backward pass
    subtotals: Address = None  # shaped like y, if the sums are so long that they would drift
    row_multiple: int = 1  # at which a task's rows begin
    first_site: int = 0  # of a band, which is one task
    ahead: Address = None  # as in `prefetch_ahead`
    # Dense only
    columns: int = 0
    tap_columns: int = 0
    weight_of: Address = None  # int64 for each column: its index in a row of values
    row_stride: int = 0
    padding: Address = None  # the zeros, whose columns are skipped
    skips_zeros: int = False  # also skip the rows of x that are zero in every lane, which changes no sum
    # Sparse input only
    dense_kernel: int = 0  # its address: it takes over unless under `max_density_percent` of x is nonzero
    max_density_percent: int = 0
    sample_table: Address = None  # as in `PackBatch`, if x is the network's input
    scratch: Address = None
    scratch_bytes: int = 0  # for each task
    # Sparse only
    starts: Address = None  # int32: where the entries of each (panel, row) begin
    panel_ranges: Address = None  # int32 (position, 3): its range of panels, and a tap whose address all share, or -1
    positions: int = 0


class WeightGradient(NamedTuple):
    """The arguments of grads[shard] = dy @ x.T over the shard's sites. A task is one of `blocks` parts of a shard.

    The shards depend on the shapes alone and the optimizer adds them in order, so threads change no bit.
    """

    indirection: Address
    taps: int
    dy: Address
    sites: int
    rows: int
    blocks: int
    chunk: int  # sites summed in registers
    grads: Address
    shard_bytes: int
    bias_grads: Address
    bias_shard_bytes: int
    tap_of: Address
    offset_of: Address
    # A band, which is one task
    first_site: int = 0
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ahead: Address = None  # as in `prefetch_ahead`
    # Dense only
    columns: int = 0
    row_stride: int = 0
    is_normed: int = False  # dy comes through a batch norm, so no row of it is zero, and the bias has no gradient
    # Sparse only
    starts: Address = None
    panels: int = 0
    panel_ranges: Address = None
    positions: int = 0


@inlined
def task_bounds(op: Matmul, task: int, tasks: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The range of sites and the range of rows that a task computes."""
    if tasks == 1:  # A band, or one site of a fused pool, where the divisions would be slow.
        return (op.first_site, op.first_site + op.sites), (0, op.rows)
    sites = split_range(op.sites, task // op.blocks, tasks // op.blocks)
    first, last = split_range(-(-op.rows // op.row_multiple), task % op.blocks, op.blocks)
    return sites, (first * op.row_multiple, min(last * op.row_multiple, op.rows))


@inlined
def gradient_task(op: WeightGradient, task: int, tasks: int) -> tuple[int, int, tuple[int, int]]:
    """A task's shard, block and range of sites."""
    if tasks == 1:
        return op.shard, 0, (op.first_site, op.first_site + op.sites)
    return task // op.blocks, task % op.blocks, split_range(op.sites, task // op.blocks, tasks // op.blocks)


@inlined
def keep_subtotals(op: Matmul, site: int, rows: tuple[int, int], panel: int, last: bool) -> None:
    """Move the partial sums aside every few panels, and back for the last. Call it before each panel but the first."""
    if panel % _PANELS_PER_SUBTOTAL == 1 or last:
        for at in range((site * op.rows + rows[0]) * ROW_BYTES, (site * op.rows + rows[1]) * ROW_BYTES, ROW_BYTES):
            sums = load(op.y + at, LANES)
            if panel > 1:
                sums = sums + load(op.subtotals + at, LANES)
            store(op.subtotals + at, sums)
            store(op.y + at, sums if last else full(0.0, LANES))
