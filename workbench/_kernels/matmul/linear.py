"""What the dense and sparse kernels share.

Both see Dense and Conv as one thing. A *site* is one position of one tile. At each site the output's rows are a matrix
times the rows under the window, and `sources[site, tap]` is the address of the pixel under each tap, or of zeros for
padding. Dense has one position and one tap. The input's gradient is the same product, transposed.
"""

from typing import Any, NamedTuple

import numpy as np

from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.memory import Address, share
from workbench._kernels.runtime.processor import LANES, ROW_BYTES
from workbench._kernels.simd.vectors import full, load, store

_PANELS_A_SUBTOTAL = 8


class Product(NamedTuple):
    """y = matrix @ x + bias. A task is a range of sites and one of `blocks` ranges of rows."""

    sources: Address
    taps: int
    y: Address
    sites: int
    rows: int
    blocks: int
    values: Address
    tap_of: Address  # int32, for each column (dense) or entry (sparse)
    offset_of: Address  # int32 likewise: bytes from the tap's source
    bias: Address = None
    rectify: int = False  # apply a ReLU
    gate: Address = None  # shaped like y, which is zeroed where this is not positive: a ReLU's backward pass
    subtotals: Address = None  # shaped like y, if the sums are so long that they would drift
    # Dense only
    columns: int = 0
    weight_of: Address = None  # int64 for each column: its index in a row of values
    row_stride: int = 0
    padding: Address = None  # the zeros, whose columns are skipped
    skips_zeros: int = False  # also those of x that a ReLU has silenced in every lane, which changes no sum
    # Sifted only
    in_full: int = 0  # the dense kernel, which takes over unless under `most_percent` of x is nonzero
    most_percent: int = 0
    origins: Address = None  # as for `Gather`, if x is the input
    orders: Address = None
    scratch: Address = None
    scratch_bytes: int = 0  # for each task
    # Sparse only
    starts: Address = None  # int32: where the entries of each (panel, row) begin
    routes: Address = None  # int32 (position, 3): its range of panels, and a tap whose source all share, or -1
    positions: int = 0


class WeightGradient(NamedTuple):
    """grads[shard] = the sum of dy @ x.T over the shard's sites. A task is a shard and one of `blocks` parts of it.

    The shards depend on the shapes alone and the optimizer adds them in order, so threads change no bit.
    """

    sources: Address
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
    # Dense only
    columns: int = 0
    row_stride: int = 0
    # Sparse only
    starts: Address = None
    panels: int = 0
    routes: Address = None
    positions: int = 0


@inlined
def bounds(op: Product, task: int, tasks: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """A task's sites, and its rows."""
    if tasks == 1:  # As for each site before a pool, where the divisions would show.
        return (0, op.sites), (0, op.rows)
    return share(op.sites, task // op.blocks, tasks // op.blocks), share(op.rows, task % op.blocks, op.blocks)


@inlined
def keep_subtotals(op: Product, site: int, rows: tuple[int, int], panel: int, last: bool) -> None:
    """Called before each panel but the first, it moves the sums so far aside now and then, and back for the last."""
    if panel % _PANELS_A_SUBTOTAL == 1 or last:
        for at in range((site * op.rows + rows[0]) * ROW_BYTES, (site * op.rows + rows[1]) * ROW_BYTES, ROW_BYTES):
            sums = load(op.y + at, LANES)
            if panel > 1:
                sums = sums + load(op.subtotals + at, LANES)
            store(op.subtotals + at, sums)
            store(op.y + at, sums if last else full(0.0, LANES))


@inlined
def floor_of(rectify: bool) -> Any:
    """Clamping at minus infinity changes nothing, and is cheaper than a branch."""
    return np.float32(0.0 if rectify else -np.inf)
