"""What a run has measured so far, and that as the tables that users read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._extras import pd
from workbench._graph.store import Doubles, Ints
from workbench._pruning.schedules import sparsities_at
from workbench._training.optimizers import rates
from workbench._training.setup import Setup

_TRACE_ROWS = 400


def trace_width(total_steps: int) -> int:
    """How many steps share a row of the trace."""
    return -(-total_steps // _TRACE_ROWS)


@dataclass(frozen=True, eq=False)
class Log:
    """A run's measurements. A log never changes, so other threads and branches can hold one without a lock.

    It holds counts of live weights, not sparsities: a branch may count other layers and aim at other targets.
    Losses are added one by one, so no sum depends on where a pause fell.
    """

    step: int
    width: int
    """The number of steps in a row of the trace."""
    trace_sums: Doubles
    """The summed loss of each row that has begun."""
    trace_alive: Ints
    """The live weights during each row's last step, as (rows, weighted layers)."""
    scores: Doubles
    """A row for each finished superbatch: loss, validation loss, validation accuracy, seconds, and each metric."""
    alive: Ints
    """The live weights after each finished superbatch, as (superbatches, weighted layers)."""
    open_loss: float = 0.0
    """The summed loss of the superbatch in progress."""
    open_seconds: float = 0.0

    @classmethod
    def empty(cls, total_steps: int, layers: int, metrics: int) -> Log:
        no_counts = np.empty((0, layers), np.int64)
        return cls(0, trace_width(total_steps), np.empty(0), no_counts, np.empty((0, 4 + metrics)), no_counts)

    @property
    def superbatches(self) -> int:
        return len(self.scores)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.trace_sums, self.trace_alive, self.scores, self.alive))

    def after_steps(self, losses: Doubles, alive: Ints, seconds: float) -> Log:
        """The log with more steps, given each one's loss and live weights."""
        stop = self.step + len(losses)
        rows = np.arange(self.step, stop) // self.width
        sums = np.zeros(rows[-1] + 1)
        sums[: len(self.trace_sums)] = self.trace_sums
        np.add.at(sums, rows, losses)
        row_ends = np.minimum(np.arange(rows[0] + 1, rows[-1] + 2) * self.width, stop)
        return replace(
            self,
            step=stop,
            trace_sums=sums,
            trace_alive=np.concatenate([self.trace_alive[: rows[0]], alive[row_ends - 1 - self.step]]),
            open_loss=float(np.concatenate([[self.open_loss], losses]).cumsum()[-1]),
            open_seconds=self.open_seconds + seconds,
        )

    def after_validation(self, batches: int, scores: Sequence[float], alive: Ints, seconds: float) -> Log:
        """The log with the open superbatch finished. `scores` are the validation's loss, accuracy and metrics."""
        val_loss, val_accuracy, *metrics = scores
        row = [self.open_loss / batches, val_loss, val_accuracy, self.open_seconds + seconds, *metrics]
        return replace(
            self,
            scores=np.concatenate([self.scores, [row]]),
            alive=np.concatenate([self.alive, [alive]]),
            open_loss=0.0,
            open_seconds=0.0,
        )


def history_columns(setup: Setup, log: Log, first_row: int = 0) -> dict[str, NDArray[Any]]:
    """The columns of `Run.history`. They need no pandas, because each superbatch's report is one of their rows."""
    batches = setup.batches
    total = setup.total_steps
    pruning = setup.pruning
    superbatch = np.arange(first_row + 1, log.superbatches + 1, dtype=np.int64)
    ends = superbatch * batches
    loss, val_loss, val_accuracy, seconds, *metrics = log.scores[first_row:].T
    # The cut due at the end of a superbatch comes after its validation, unless it is the last one.
    targets = sparsities_at(pruning.schedule, ends - (ends < total)) if pruning else np.zeros(len(ends))
    return {
        "superbatch": superbatch,
        "step": ends,
        "loss": loss,
        "val_loss": val_loss,
        "val_accuracy": val_accuracy,
        **{f"val_{name}": values for name, values in zip(setup.metrics, metrics, strict=True)},
        "sparsity": setup.sparsity(log.alive[first_row:]),
        "target_sparsity": targets,
        "lr": rates(setup.optimizer.lr, ends - 1, total),
        "seconds": seconds,
        "samples_per_second": batches * setup.steps.batch_size / np.maximum(seconds, 1e-9),
    }


def history(setup: Setup, log: Log) -> pd.DataFrame:
    return pd.DataFrame(history_columns(setup, log))


def trace(setup: Setup, log: Log) -> pd.DataFrame:
    starts = np.arange(len(log.trace_sums), dtype=np.int64) * log.width
    ends = np.minimum(starts + log.width, log.step)
    sparsity = setup.sparsity(log.trace_alive)
    return pd.DataFrame({"step": ends - 1, "loss": log.trace_sums / (ends - starts), "sparsity": sparsity})


def layer_history(setup: Setup, log: Log) -> pd.DataFrame:
    names = list(setup.layer_sizes)
    sizes = np.array(list(setup.layer_sizes.values()))
    return pd.DataFrame(
        {
            "superbatch": np.repeat(np.arange(1, log.superbatches + 1, dtype=np.int64), len(names)),
            "layer": np.tile(np.array(names), log.superbatches),
            "sparsity": ((sizes - log.alive) / sizes).ravel(),
        }
    )
