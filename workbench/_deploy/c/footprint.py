"""What `NAME_run` takes on a Cortex-M4, from the calls that it makes and each kernel's measured costs."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from workbench._checks import flag
from workbench._deploy.c.calls import Call, Constant, Output, Scratch
from workbench._deploy.c.program import Program
from workbench._deploy.integers import IntegerModel
from workbench._extras import pd

COSTS = Path(__file__).with_name("costs.json")
"""For each kernel, its `bytes`, and the `instructions` for each count in its work. `benchmarks.fit_costs` writes it."""
COLUMNS = ["flash_bytes", "ram_bytes", "instructions"]

_CODE_MARGIN = 1.04
"""For another release of the compiler."""
_ENTRY_BYTES = 96


@cache
def _costs() -> dict[str, Any]:
    return dict(json.loads(COSTS.read_text(encoding="utf-8")))


def _calling_bytes(call: Call) -> int:
    """At most: a load and a literal for an address, a sum for a place in the arena, and a store from the fifth on."""
    sizes = (
        7 if isinstance(it, Constant | str) else 6 if isinstance(it, Output | Scratch) else 4 for it in call.arguments
    )
    return 4 + sum(sizes) + 2 * max(0, len(call.arguments) - 4)


def layer_costs(program: Program) -> dict[str, tuple[int, int, int]]:
    """A kernel's code, like a shared constant, counts toward the first layer that needs it."""
    costs, rows, counted = _costs(), {}, set[object]()
    for position, (name, step) in enumerate(program.steps.items()):
        flash, instructions = 0.0 if counted or not step.calls else _ENTRY_BYTES, 0.0
        for call in step.calls:
            sizes: dict[object, float] = {it.key: it.size for it in call.arguments if isinstance(it, Constant)}
            sizes |= {kernel: _CODE_MARGIN * costs[kernel]["bytes"] for kernel in call.work}
            flash += _calling_bytes(call) + sum(size for key, size in sizes.items() if key not in counted)
            counted |= sizes.keys()
            instructions += 2 * len(call.arguments)
            instructions += sum(
                count * price
                for kernel, counts in call.work.items()
                for count, price in zip(counts, costs[kernel]["instructions"], strict=True)
            )
        rows[name] = round(flash), program.bytes_in_use(position), round(instructions)
    return rows


def totals(program: Program) -> list[int]:
    flash, _, instructions = map(sum, zip(*layer_costs(program).values(), strict=True))
    return [flash, program.arena_bytes, instructions]


def footprint_of(model: IntegerModel, *, by_layer: bool) -> "pd.Series[int] | pd.DataFrame":
    if flag("by_layer", by_layer):
        rows = layer_costs(Program(model))
        return pd.DataFrame(list(rows.values()), index=pd.Index(list(rows), name="layer"), columns=COLUMNS)
    return pd.Series(totals(Program(model)), COLUMNS, name="footprint on a Cortex-M4")
