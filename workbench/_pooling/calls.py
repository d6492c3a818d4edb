"""Which form of the pooling kernel suits a table and a width. No choice here changes a result."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench._kernels.buffers import Scratch
from workbench._kernels.pool import ROUTES, SUMS, WIDEST, Form, Pooling, pooling_kernel
from workbench._kernels.program import Call
from workbench._memory import check_fits
from workbench._pooling.tables import Links, in_stages

_NARROW = 4
_MOST_WRITTEN, _MOST_READ = 32, 48
"""Floats of a block that AVX2's registers hold."""
_WORTH_A_KERNEL = 2**16
"""Floats read. Each form of block is compiled on first use, which a small array would never repay."""


def pooling_calls(
    work: int, links: Links, items: int, width: int, fit: Callable[[Links], tuple[Links, Form]], **fields: Any
) -> list[Call]:
    """Calls to run one after another: the first reads `x`, and the last writes `out`. Only long sums need several."""
    *earlier, last = in_stages(links) if work == SUMS else [links]
    calls = []
    for stage in earlier:
        positions = len(stage.starts) - 1
        check_fits(4 * items * positions * width, "the partial sums of these pooling windows")
        partial = Scratch(items * positions * width)
        calls.append(_call(work, *fit(stage), items, width, fields | {"out": partial}))
        fields |= {"x": partial, "x_positions": positions}
    return [*calls, _call(work, *fit(last), items, width, fields)]


def _call(work: int, links: Links, form: Form, items: int, width: int, fields: dict[str, Any]) -> Call:
    positions = len(links.starts) - 1
    arguments = Pooling(items=items, width=width, out_positions=positions, **links._asdict(), **fields)
    cycles = items * (len(links.members) + positions) * (width * form.block / 4 + 4)
    return Call.split(pooling_kernel(work, form), arguments, cycles=cycles, most=items * positions)


def tile_form(work: int) -> Form:
    """One form for every model, so that a new one compiles nothing. Only sums have registers for the widest."""
    return Form(WIDEST if work == SUMS else WIDEST // 2)


def fitted_form(work: int, links: Links, items: int, width: int) -> tuple[Links, Form]:
    """The quickest form for plain arrays, and the table as that form reads it."""
    if width > _NARROW:
        sizes = [size for size in (WIDEST, WIDEST // 2, 8, _NARROW) if size <= min(width, tile_form(work).lanes)]
        if work == ROUTES:
            sizes.sort(key=lambda size: width % size != 0)
        return links, Form(sizes[0], whole=sizes[0] == width)
    if items * len(links.members) * width >= _WORTH_A_KERNEL and np.ptp(np.diff(links.starts)) == 0:
        for block in range(_MOST_WRITTEN // width, 1, -1):
            if found := _in_blocks(links, width, block):
                return found
    return links, Form(width, whole=True)


def suits_routes(form: Form, width: int) -> bool:
    """Vectors that overlap would count a routed gradient twice, and with few lanes scattering is quicker."""
    return width % form.lanes == 0 and form.lanes * form.block >= 8


def _in_blocks(links: Links, width: int, block: int) -> tuple[Links, Form] | None:
    """Where every block of positions is its first one, shifted in the same way. All have equally many members."""
    blocks, rest = divmod(len(links.starts) - 1, block)
    if rest:
        return None
    members, weights = links.members.reshape(blocks, block, -1), links.weights.reshape(blocks, block, -1)
    shifts = members[0, :, 0] - members[0, 0, 0]
    repeat = int(np.count_nonzero(shifts == 0))
    form = Form(width, True, block, int(shifts[repeat]) if repeat < block else 1, repeat)
    if form.stride < 1 or form.read > _MOST_READ:
        return None
    pattern = np.arange(block)[:, None] // repeat * form.stride
    if (members != members[:, :1] + pattern).any() or (weights != weights[:, :1]).any():
        return None
    return Links(links.starts[: blocks + 1], members[:, 0].flatten(), weights[:, 0].flatten()), form
