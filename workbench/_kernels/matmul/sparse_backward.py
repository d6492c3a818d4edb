"""Both gradients of a sparse convolution in one loop.

A sparse product waits for its rows to come from the second-level cache. Each row of the output's gradient that a weight
reads serves both gradients, so fetching it once saves a third of the time.
"""

from typing import NamedTuple

from workbench._kernels.layers.activations import IDENTITY, RELU, activate_row, differentiate_row, no_sums, terms_of
from workbench._kernels.layers.rows import add_to, add_to_pair, begin_sums, clear, end_sums, pair_at, sites_of
from workbench._kernels.matmul.sparse import PAIRS_SITES, Window, address_of_entry, window_at
from workbench._kernels.runtime.bands import prefetch_ahead
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, opaque, stack_space
from workbench._kernels.runtime.processor import REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import computed_here, reduce_sum
from workbench._kernels.simd.vectors import FourVectors, Vector, full, load, multiply_add, store, where

_QUARTER = 16
_QUARTER_BYTES = 4 * _QUARTER
_SUM_BYTES = 4 * REGISTER
_ROWS_SPACE = (2 * ROW_BYTES + 64) // 8


@inlined
def _quarter_of(x: tuple[int, FourVectors], index: int) -> Vector:
    """A quarter of a row, which is given both as its address and loaded. Sixteen registers can keep only one."""
    return x[1][index] if PAIRS_SITES or index == 0 else load(x[0] + index * _QUARTER_BYTES, _QUARTER)


@inlined
def _both_products(
    dy: int, weight: float, x: tuple[int, FourVectors], dx: FourVectors, products: Vector
) -> tuple[FourVectors, Vector]:
    """Add one weight's share to a row of the input's gradient, and that row's share of the weight's to `products`.

    A row is handled in quarters, so that LLVM holds only one of dy in registers.
    """
    values = load(dy, _QUARTER)
    a = computed_here(multiply_add(weight, values, dx[0]))
    products = multiply_add(_quarter_of(x, 0), values, products)
    values = load(dy + _QUARTER_BYTES, _QUARTER)
    b = computed_here(multiply_add(weight, values, dx[1]))
    products = multiply_add(_quarter_of(x, 1), values, products)
    values = load(dy + 2 * _QUARTER_BYTES, _QUARTER)
    c = computed_here(multiply_add(weight, values, dx[2]))
    products = multiply_add(_quarter_of(x, 2), values, products)
    values = load(dy + 3 * _QUARTER_BYTES, _QUARTER)
    d = computed_here(multiply_add(weight, values, dx[3]))
    return (a, b, c, d), multiply_add(_quarter_of(x, 3), values, products)


@inlined
def _load_quarters(row: int) -> FourVectors:
    first_half = load(row, _QUARTER), load(row + _QUARTER_BYTES, _QUARTER)
    return (*first_half, load(row + 2 * _QUARTER_BYTES, _QUARTER), load(row + 3 * _QUARTER_BYTES, _QUARTER))


@inlined
def _sums_so_far(row: int, is_first: bool) -> FourVectors:
    zero = full(0.0, _QUARTER)
    return (zero, zero, zero, zero) if is_first else _load_quarters(row)


@inlined
def _store_sums(row: int, quarters: FourVectors, relu_output: int) -> None:
    for index in range(4):
        store(row + index * _QUARTER_BYTES, quarters[index])
    if relu_output:
        for at in range(0, ROW_BYTES, _QUARTER_BYTES):
            store(row + at, where(load(relu_output + at, _QUARTER) > 0.0, load(row + at, _QUARTER), 0.0))


class SparseBackward(NamedTuple):
    """The arguments of `sparse_backward`. Its sites are the input's, and its matrix is transposed, as in `Matmul`."""

    dx: Address
    channels: int
    indirection: Address
    taps: int
    values: Address
    tap_of: Address
    offset_of: Address
    starts: Address
    panel_ranges: Address
    positions: int
    spacing: int  # from a site to the next that has the same panels
    counts: Address
    entry_of: Address  # int32: where each entry of the transposed matrix is in the packed order
    products: Address  # (entry, REGISTER), for the shard at hand
    grads: Address
    shard_bytes: int
    # The input. If it `activates`, it is read as in `Activation`.
    activates: int
    x: Address
    centres: Address
    scales: Address
    shifts: Address
    settings: Address
    kind: int
    gradient_kind: int = IDENTITY
    sums: Address = None  # as in `activation_gradient`
    pairs: Address = None
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ends_shard: int = False
    ahead: Address = None  # as in `prefetch_ahead`


@inlined
def _visit_panel(op: SparseBackward, own: Window, other: Window, panel: int, is_clear: bool, is_pair: bool) -> None:
    """Go through one panel for one site, or for two. The last two arguments are constants."""
    starts = int32s(op.starts + 4 * panel * op.channels)
    is_first = panel == own.first_panel
    is_last = panel == own.last_panel
    masks = is_last and op.gradient_kind == RELU and not op.sums
    rows = (stack_space(_ROWS_SPACE) + 63) & -64
    apart = (other.site - own.site) * op.channels * ROW_BYTES
    k = int(starts[0])
    for channel in range(op.channels):
        row = (own.site * op.channels + channel) * ROW_BYTES
        at = opaque(op.x + row)
        out = opaque(op.dx + row)
        if is_first:
            prefetch_ahead(op.ahead)
        own_row, other_row = at, at + apart
        if op.activates:
            own_row, other_row = rows, rows + ROW_BYTES
            activate_row(op.kind, terms_of(op, channel), at, own_row)
            if is_pair:
                activate_row(op.kind, terms_of(op, channel), at + apart, other_row)
        x, dx = (own_row, _load_quarters(own_row)), _sums_so_far(out, is_first)
        other_x, other_dx = (other_row, _load_quarters(other_row)), _sums_so_far(out + apart, is_first)
        end = int(starts[channel + 1])
        while k != end:
            weight = floats(op.values)[k]
            sums = op.products + k * _SUM_BYTES
            products = load(sums, _QUARTER) if PAIRS_SITES else full(-0.0, _QUARTER)
            dx, products = _both_products(opaque(address_of_entry(op, own, k, is_clear)), weight, x, dx, products)
            if is_pair:
                dy = opaque(address_of_entry(op, other, k, is_clear))
                other_dx, products = _both_products(dy, weight, other_x, other_dx, products)
            if PAIRS_SITES:  # A quarter is then one register.
                store(sums, products)
            else:
                add_to(sums, products)
            k = opaque(k + 1)
        _store_sums(out, dx, at if masks else 0)
        if is_pair:
            _store_sums(out + apart, other_dx, at + apart if masks else 0)
        if is_last and op.sums:
            terms = terms_of(op, channel)
            pair = differentiate_row(op.kind, terms, (at, out, out), no_sums())
            if is_pair:
                pair = differentiate_row(op.kind, terms, (at + apart, out + apart, out + apart), pair)
            add_to_pair(pair_at(op, channel), *pair)


@inlined
def _visit(op: SparseBackward, own: Window, other: Window, is_pair: bool) -> None:
    for panel in range(own.first_panel, own.last_panel + 1):
        if own.common and other.common:
            _visit_panel(op, own, other, panel, True, is_pair)
        else:
            _visit_panel(op, own, other, panel, False, is_pair)


@Kernel
def sparse_backward(arguments: Pointer[SparseBackward], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    entries = int64s(op.counts)[0]
    if not op.continues:
        clear(op.products, entries * _SUM_BYTES)
    begin_sums(op)
    for site in sites_of(op):
        own = window_at(op, site)
        partner = site + (-op.spacing if (site - op.first_site) // op.spacing % 2 else op.spacing)
        other = window_at(op, partner) if PAIRS_SITES and partner < op.first_site + op.sites else own
        if not PAIRS_SITES or other.site == site or other.first_panel != own.first_panel:
            _visit(op, own, own, False)
        elif site < partner:
            _visit(op, own, other, True)
    end_sums(op)
    grads = floats(op.grads + op.shard * op.shard_bytes)
    for k in range(entries if op.ends_shard else 0):
        grads[int32s(op.entry_of)[k]] = reduce_sum(load(op.products + k * _SUM_BYTES, REGISTER))
