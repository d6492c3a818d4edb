"""A run's log as the tables that users read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from workbench._training.log import Log
from workbench._training.optimizers import rates

if TYPE_CHECKING:
    import pandas as pd

    from workbench._training.experiment import Experiment


def _sparsity(experiment: Experiment, alive: NDArray[np.int64]) -> NDArray[np.float64]:
    counted = experiment._counted
    weights = int(experiment._layer_sizes[counted].sum())
    return np.asarray((weights - alive[:, counted].sum(axis=1)) / weights)


def history_columns(experiment: Experiment, log: Log, first_row: int = 0) -> dict[str, NDArray[Any]]:
    """Without pandas, because each report of a superbatch is one of these rows."""
    batches, total, pruning = experiment._batches, experiment.total_steps, experiment.pruning
    superbatch = np.arange(first_row + 1, log.superbatches + 1, dtype=np.int64)
    ends = superbatch * batches
    loss, val_loss, val_accuracy, seconds = log.scores[first_row:].T
    # The cut due at the end of a superbatch comes after its validation, unless it is the last one.
    targets = pruning.schedule._sparsities(ends - (ends < total)) if pruning else np.zeros(len(ends))
    return {
        "superbatch": superbatch,
        "step": ends,
        "loss": loss,
        "val_loss": val_loss,
        "val_accuracy": val_accuracy,
        "sparsity": _sparsity(experiment, log.alive[first_row:]),
        "target_sparsity": targets,
        "lr": rates(experiment.optimizer.lr, ends - 1, total),
        "seconds": seconds,
        "samples_per_second": batches * experiment.steps.batch_size / np.maximum(seconds, 1e-9),
    }


def history(experiment: Experiment, log: Log) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(history_columns(experiment, log))


def trace(experiment: Experiment, log: Log) -> pd.DataFrame:
    import pandas as pd

    starts = np.arange(len(log.trace_sums), dtype=np.int64) * log.width
    ends = np.minimum(starts + log.width, log.step)
    sparsity = _sparsity(experiment, log.trace_alive)
    return pd.DataFrame({"step": ends - 1, "loss": log.trace_sums / (ends - starts), "sparsity": sparsity})


def layer_history(experiment: Experiment, log: Log) -> pd.DataFrame:
    import pandas as pd

    names, sizes = [node.name for node in experiment._graph.weighted], experiment._layer_sizes
    return pd.DataFrame(
        {
            "superbatch": np.repeat(np.arange(1, log.superbatches + 1, dtype=np.int64), len(names)),
            "layer": np.tile(np.array(names), log.superbatches),
            "sparsity": ((sizes - log.alive) / sizes).ravel(),
        }
    )
