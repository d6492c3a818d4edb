"""Rough costs of one layer from its shapes alone, for a search that must rank layers before it has a network."""

import math

from workbench._graph.node import Node
from workbench._ops.linear import Dense

INSTRUCTIONS_MARGIN = 1.06
"""A footprint's instructions have been up to 5.5% under the emulator's count. Its flash and RAM are never under."""


def dense_costs(node: Node) -> dict[str, float]:
    """Roughly what a layer with weights takes when none of them is pruned, under the names of a `Budget`'s limits."""
    outputs = math.prod(node.output_shape)
    multiplies = node.weight_count * node.weight_uses
    return {
        "flash_bytes": node.weight_count,
        "ram_bytes": outputs,
        "instructions": multiplies + 12 * outputs,
        "multiplies": multiplies,
    }


def break_even_density(node: Node) -> float:
    """The density from which a layer of this kind gains little or nothing from its zeros."""
    return 0.28 if isinstance(node.op, Dense) else 0.48
