"""A run's log as the tables that users read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from workbench._pruning.schedules import sparsities_at
from workbench._training.experiment_setup import Setup
from workbench._training.log import Log
from workbench._training.optimizers import rates

if TYPE_CHECKING:
    import pandas as pd


def history_columns(setup: Setup, log: Log, first_row: int = 0) -> dict[str, NDArray[Any]]:
    """Without pandas, because each report of a superbatch is one of these rows."""
    batches, total, pruning = setup.batches, setup.total_steps, setup.pruning
    superbatch = np.arange(first_row + 1, log.superbatches + 1, dtype=np.int64)
    ends = superbatch * batches
    loss, val_loss, val_accuracy, seconds = log.scores[first_row:].T
    # The cut due at the end of a superbatch comes after its validation, unless it is the last one.
    targets = sparsities_at(pruning.schedule, ends - (ends < total)) if pruning else np.zeros(len(ends))
    return {
        "superbatch": superbatch,
        "step": ends,
        "loss": loss,
        "val_loss": val_loss,
        "val_accuracy": val_accuracy,
        "sparsity": setup.sparsity(log.alive[first_row:]),
        "target_sparsity": targets,
        "lr": rates(setup.optimizer.lr, ends - 1, total),
        "seconds": seconds,
        "samples_per_second": batches * setup.steps.batch_size / np.maximum(seconds, 1e-9),
    }


def history(setup: Setup, log: Log) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(history_columns(setup, log))


def trace(setup: Setup, log: Log) -> pd.DataFrame:
    import pandas as pd

    starts = np.arange(len(log.trace_sums), dtype=np.int64) * log.width
    ends = np.minimum(starts + log.width, log.step)
    sparsity = setup.sparsity(log.trace_alive)
    return pd.DataFrame({"step": ends - 1, "loss": log.trace_sums / (ends - starts), "sparsity": sparsity})


def layer_history(setup: Setup, log: Log) -> pd.DataFrame:
    import pandas as pd

    names, sizes = list(setup.layer_sizes), np.array(list(setup.layer_sizes.values()))
    return pd.DataFrame(
        {
            "superbatch": np.repeat(np.arange(1, log.superbatches + 1, dtype=np.int64), len(names)),
            "layer": np.tile(np.array(names), log.superbatches),
            "sparsity": ((sizes - log.alive) / sizes).ravel(),
        }
    )
