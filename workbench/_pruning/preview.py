"""What a run's cuts will do, worked out without training: their counts, and the layers that they leave too narrow."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench._extras import pd
from workbench._graph.channels import Channels
from workbench._graph.graph import Graph


@dataclass(frozen=True, eq=False, repr=False)
class Preview:
    """What an experiment's pruning will do, worked out without training. `Experiment.preview` returns it.

    Its warnings tell of the following. The first three are also a `UserWarning` before training.

    - The run ends before the schedule does.
    - A layer will be a bottleneck, which means that it is left with fewer values for a sample than the model has
      outputs. If the model was built with a place that is narrower than its outputs, the limit is half of that place's
      values. With the default allocation, this happens only near the sparsity at which it cannot be avoided.
    - Regrowth will make no update.
    - The pattern or the floors put the target out of reach. This is a `UserWarning` too if the target is missed by over
      half a point, or by over five points where whole channels are the only cause.
    - The last cut leaves no steps in which to recover.
    - A layer is sure to end at its floor.
    - An `NM` pattern will stay incomplete, because of weights that were pruned before the run.
    - The counts are only estimates. That happens where the scores choose among blocks or channels of different sizes.
      Without this warning, the counts are exactly those of the run.

    Attributes:
        cuts: A table with a row for each cut in the run. It has the `step`, and the `sparsity` and the number of
            weights that are `alive` after the cut.
        final_sparsity: The sparsity at the end of the run.
        warnings: The warnings, as sentences.
    """

    cuts: "pd.DataFrame"
    final_sparsity: float
    warnings: list[str]
    _regrowth: str | None = None

    def __repr__(self) -> str:
        count = len(self.cuts)
        lines = [f"Preview: {count:,} cut{'' if count == 1 else 's'}, final sparsity {self.final_sparsity:.2%}"]
        if self._regrowth:
            lines.append(self._regrowth)
        if count:
            lines.append(self.cuts.to_string(index=False, max_rows=10))
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def make_preview(
    steps: ArrayLike, alive: ArrayLike, weight_count: int, start_alive: int, warnings: list[str]
) -> Preview:
    """The preview of cuts at those steps. With no steps, it is that of a run without pruning."""
    counts = np.array(alive, np.int64)
    total = max(weight_count, 1)
    columns = {"step": np.array(steps, np.int64), "sparsity": (weight_count - counts) / total, "alive": counts}
    final_alive = int(counts[-1]) if len(counts) else start_alive
    return Preview(pd.DataFrame(columns, copy=False), (weight_count - final_alive) / total, warnings)


class Bottleneck(NamedTuple):
    layer: str
    width: int
    full_width: int
    limit: str
    """The width that the layer falls short of, as a phrase for the warning."""

    def warning(self, allocation: object, *, estimated: bool) -> str:
        first = "" if allocation == "global" else "use the default allocation, "
        return (
            f"Layer {self.layer!r} will be a bottleneck, with {'about ' if estimated else ''}{self.width} of its "
            f"{self.full_width} channels: fewer than {self.limit}. "
            f"To keep it wider, {first}lower the sparsity or set min_density."
        )


def bottlenecks(
    graph: Graph, channels: Channels, removed: NDArray[np.bool_], alive: NDArray[np.bool_]
) -> tuple[Bottleneck, ...]:
    """The layers where the removed units leave a sample fewer values than the model has outputs.

    A model that was built with such a place, as an autoencoder is, may lose half of that place's values. A branch
    is never a bottleneck, since the sample also goes round it.
    """
    hidden = [node for node in graph.trunk if not channels.fixed[channels.outputs[node.name]].any()]
    outputs = math.prod(graph.output_shape)
    narrowest = min((math.prod(node.output_shape) for node in hidden), default=outputs)
    if outputs <= narrowest:
        needed: float = outputs
        limit = f"the model's {outputs} outputs need"
    else:
        needed = narrowest / 2
        limit = f"half of the {narrowest} at the model's narrowest"
    found = {}
    for node in hidden:
        units = channels.outputs[node.name]
        if removed[units].any() and np.count_nonzero(alive[units]) * node.positions < needed:
            lost = units[removed[units]][0]
            producer = next(producer for producer in graph.weighted if lost in channels.outputs[producer.name])
            produced = channels.outputs[producer.name]
            found[producer.name] = Bottleneck(
                producer.name, int(np.count_nonzero(alive[produced])), len(produced), limit
            )
    return tuple(found.values())
