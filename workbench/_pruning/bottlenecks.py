"""Finds the layers that channel pruning leaves too narrow for what must pass through them."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._graph.channels import Channels
from workbench._graph.graph import Graph


class Bottleneck(NamedTuple):
    layer: str
    width: int
    full_width: int
    limit: str
    """What it is narrower than."""

    def warning(self, allocation: object, *, estimated: bool) -> str:
        first = "" if allocation == "global" else "use the default allocation, "
        return (
            f"Layer {self.layer!r} will be a bottleneck, with {'about ' if estimated else ''}{self.width} of its "
            f"{self.full_width} channels: fewer than {self.limit}. "
            f"To keep it wider, {first}lower the sparsity or set min_density."
        )


def bottlenecks(
    graph: Graph, channels: Channels, removed: NDArray[np.bool_], living: NDArray[np.bool_]
) -> tuple[Bottleneck, ...]:
    """Where the removed units leave a sample fewer values than the model has outputs.

    A model that was built with such a place, as an autoencoder is, may lose half of that place's values. A branch
    is never a bottleneck, since the sample also goes round it.
    """
    hidden = [node for node in graph.trunk if not channels.fixed[channels.outputs[node.name]].any()]
    outputs = math.prod(graph.output_shape)
    narrowest = min((math.prod(node.output_shape) for node in hidden), default=outputs)
    needed, limit = (
        (outputs, f"the model's {outputs} outputs need")
        if outputs <= narrowest
        else (narrowest / 2, f"half of the {narrowest} at the model's narrowest")
    )
    found = {}
    for node in hidden:
        units = channels.outputs[node.name]
        if removed[units].any() and np.count_nonzero(living[units]) * node.positions < needed:
            maker = next(maker for maker in graph.weighted if units[0] in channels.outputs[maker.name])
            made = channels.outputs[maker.name]
            found[maker.name] = Bottleneck(maker.name, int(np.count_nonzero(living[made])), len(made), limit)
    return tuple(found.values())
