"""What a run's cuts will do, worked out without training."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Preview:
    """A dry run of the pruning.

    Attributes:
        cuts: a row for each cut within the run: its `step`, and the `sparsity` and weights `alive` after it.
        final_sparsity: the sparsity at the end of the run.
        warnings: what may surprise you, a sentence each. One says so if the counts are only estimates.
    """

    cuts: "pd.DataFrame"
    final_sparsity: float
    warnings: list[str]

    def __repr__(self) -> str:
        count = len(self.cuts)
        lines = [f"Preview: {count:,} cut{'' if count == 1 else 's'}, final sparsity {self.final_sparsity:.2%}"]
        if count:
            lines.append(self.cuts.to_string(index=False, max_rows=10))
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def make_preview(
    steps: ArrayLike, alive: ArrayLike, weight_count: int, start_alive: int, warnings: list[str]
) -> Preview:
    """With no steps, this is also the preview of a run without pruning."""
    import pandas as pd

    counts, total = np.array(alive, np.int64), max(weight_count, 1)
    columns = {"step": np.array(steps, np.int64), "sparsity": (weight_count - counts) / total, "alive": counts}
    final_alive = int(counts[-1]) if len(counts) else start_alive
    return Preview(pd.DataFrame(columns, copy=False), (weight_count - final_alive) / total, warnings)
