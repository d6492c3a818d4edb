"""What the kernels share that work row by row on one band: a range of sites and a range of channels.

Their arguments have `first_site`, `sites`, `first_channel` and `channels`. Each array has a *pitch*, the bytes from
one site to the next, since it may hold all channels or only those of the band.
"""

from typing import Any

from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.memory import floats, prefetch
from workbench._kernels.runtime.processor import ROW_BYTES

SITES_PER_SUBTOTAL = 16
"""The most sites that are summed in float32, before the sum moves to float64."""
_ROWS_AHEAD = 8


@inlined
def sites_of(op: Any) -> range:
    return range(op.first_site, op.first_site + op.sites)


@inlined
def channels_of(op: Any) -> range:
    return range(op.first_channel, op.first_channel + op.channels)


@inlined
def row_at(op: Any, array: int, pitch: int, site: int, channel: int) -> int:
    """The address of a row. It prefetches a later one, since a processor does not foresee so long a stride."""
    row = array + site * pitch + channel * ROW_BYTES
    ahead = _ROWS_AHEAD * pitch if op.sites > 2 * _ROWS_AHEAD else _ROWS_AHEAD // 2 * ROW_BYTES
    for line in range(0, ROW_BYTES, 64):
        prefetch(row + ahead + line)
    return row


@inlined
def number_of(numbers: int, channel: int, default: float) -> float:
    """A channel's number in an array that may be missing."""
    return float(floats(numbers)[channel]) if numbers else default
