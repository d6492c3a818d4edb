"""A training run: its state, its measurements, and the ways to stop, continue and fork it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from workbench._files.atomic import PathLike
from workbench._graph.parameters import checked_parameters
from workbench._graph.store import Buffer
from workbench._pruning.pruner import first_difference
from workbench._training import tables
from workbench._training.control import Control
from workbench._training.log import Log
from workbench._training.network import Network
from workbench._training.options import Progress
from workbench._training.scoring import score
from workbench._training.snapshots import Snapshot, thinned

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from workbench._pruning.pruning import Pruning
    from workbench._training.experiment import Experiment

Status = Literal["running", "finished", "stopped", "failed"]


class Run:
    """The training of one experiment, made by `Experiment.run`. It can be read from any thread while it trains.

    A stop, a save or a branch never changes the result: the bits are those of an uninterrupted run.
    """

    def __init__(self, experiment: Experiment, _start: Snapshot | None = None) -> None:
        self._experiment = experiment
        self._latest = _start or Snapshot(
            experiment._initial_state(), Log.empty(experiment.total_steps, len(experiment._graph.weighted))
        )
        self._log = self._latest.log  # runs ahead of the latest snapshot while training
        self._snapshots: tuple[Snapshot, ...] = ()
        self._reused_steps = self._log.step
        self._error: BaseException | None = None
        self._warnings: list[str] = []
        self._notes: dict[str, Any] = {}
        self._other_channel_rule: int | None = None
        """Set if another release made some of its cuts, by a rule that is not this one's."""
        self._control = Control()

    def __repr__(self) -> str:
        return f"<Run {self.status} at step {self.step} of {self.experiment.total_steps}>"

    def __getstate__(self) -> dict[str, Any]:
        state = self.__dict__.copy()
        return state | {"_log": state["_latest"].log, "_snapshots": (), "_warnings": list(self._warnings)}

    @property
    def experiment(self) -> Experiment:
        """What is being trained."""
        return self._experiment

    @property
    def status(self) -> Status:
        """One of "running", "finished", "stopped" and "failed"."""
        return "running" if self._control.running else self._outcome

    @property
    def step(self) -> int:
        """How many batches have trained."""
        return self._log.step

    @property
    def reused_steps(self) -> int:
        """How many steps a branch took from its parent instead of training them; 0 for any other run."""
        return self._reused_steps

    @property
    def network(self) -> Network:
        """A new copy of the network as of the last pause or superbatch end. Nothing that follows changes it."""
        graph, data = self.experiment._graph, self.experiment.data
        params = checked_parameters(graph, self._latest.state.params)
        return Network(graph, params, classes=data.classes, encoder=data.encoder)

    @property
    def history(self) -> pd.DataFrame:
        """A row for each finished superbatch: its mean loss, validation, sparsity, learning rate and speed."""
        return tables.history(self.experiment, self._log)

    @property
    def trace(self) -> pd.DataFrame:
        """The run in at most 400 equal stretches: each one's last `step`, its mean `loss`, and the `sparsity` then."""
        return tables.trace(self.experiment, self._log)

    @property
    def layer_history(self) -> pd.DataFrame:
        """The `sparsity` of each Dense and Conv `layer` at the end of each `superbatch`."""
        return tables.layer_history(self.experiment, self._log)

    def stop(self) -> None:
        """Ask the run to stop, and return at once. `wait` returns when it has."""
        self._control.request_stop()

    def wait(self) -> Run:
        """Block until training ends, and raise what it raised. Ctrl-C stops the run."""
        self._control.wait(self)
        return self

    def resume(
        self,
        *,
        progress: Progress = True,
        until_step: int | None = None,
        checkpoint: PathLike | None = None,
        background: bool = False,
    ) -> Run:
        """Go on from `step`, with the options of `Experiment.run`, and return this run."""
        self._control.start(self, progress, until_step, checkpoint, background)
        return self

    def branch(
        self,
        pruning: Pruning | None,
        *,
        progress: Progress = True,
        until_step: int | None = None,
        checkpoint: PathLike | None = None,
        background: bool = False,
    ) -> Run:
        """A new run, equal to `experiment.replace(pruning=pruning).run(...)`, that skips the steps both share."""
        run = self._branched(pruning, until_step)
        run._control.start(run, progress, until_step, checkpoint, background, is_new=True)
        return run

    def evaluate(self, x: Any, y: Any) -> pd.Series[float]:
        """The `loss` and `accuracy` (NaN for regression) of `network` on inputs `x` and labels `y`."""
        import pandas as pd

        loss, accuracy = score(self.experiment, self._latest.state.params, x, y)
        return pd.Series({"loss": loss, "accuracy": accuracy})

    def plot(self) -> Figure:
        """A figure of the loss, accuracy and sparsity, with the pruning window marked."""
        from workbench._views.figures import plot_run

        return plot_run(self)

    def save(self, path: PathLike) -> None:
        """Write the run as of its last pause or superbatch end, without the data. `load_run` opens it."""
        from workbench._training.file import save_run

        save_run(self, path)

    @property
    def _complete(self) -> bool:
        return self._latest.log.superbatches == self.experiment.steps.superbatches

    @property
    def _outcome(self) -> Status:
        return "failed" if self._error is not None else "finished" if self._complete else "stopped"

    @property
    def _alive(self) -> dict[str, int]:
        """The live weights of each layer, now."""
        log, names = self._log, [node.name for node in self.experiment._graph.weighted]
        if log.step == 0:
            return {name: int(np.count_nonzero(self._latest.state.params[name][Buffer.MASK])) for name in names}
        counts = log.alive if log.step == log.superbatches * self.experiment._batches else log.trace_alive
        return dict(zip(names, counts[-1].tolist(), strict=True))

    def _train_quietly(self, progress: Progress = False, *, until_step: int | None = None) -> None:
        """Train a new run in this thread. Messages go only to `_warnings`, and a failure only to `_error`."""
        self._control.train_quietly(self, progress, until_step)

    def _keep(self, snapshot: Snapshot) -> None:
        self._latest, self._log = snapshot, snapshot.log
        if not self._complete:
            self._snapshots = thinned((*self._snapshots, snapshot), first_cut=self.experiment._first_cut)

    def _drop_snapshots(self) -> None:
        self._snapshots = ()

    def _shared_snapshots(self, other: Experiment, until_step: int | None = None) -> list[Snapshot]:
        """Those that a run of `other` would pass through too, oldest first."""
        if self._other_channel_rule is not None:
            return []
        snapshots, latest = self._snapshots, self._latest
        differ = first_difference(self.experiment._pruner, other._pruner)
        limit = min(step for step in (differ, until_step, other.total_steps) if step is not None)
        shared = [snapshot for snapshot in snapshots if snapshot is not latest and snapshot.log.step <= limit]
        has_last_cut = latest.log.superbatches == other.steps.superbatches
        if latest.log.step <= limit and not (has_last_cut and differ is not None and differ <= other.total_steps):
            shared.append(latest)
        return shared

    def _shared_steps(self, pruning: Pruning | None) -> int:
        """How many steps `branch(pruning)` would reuse."""
        shared = self._shared_snapshots(self.experiment._with_pruning(pruning))
        return shared[-1].log.step if shared else 0

    def _branched(self, pruning: Pruning | None, until_step: object = None) -> Run:
        """A branch that has not started. A bad `until_step` is refused when it does."""
        experiment = self.experiment._with_pruning(pruning)
        shared = self._shared_snapshots(
            experiment, int(until_step) if isinstance(until_step, int | np.integer) else None
        )
        run = Run(experiment, shared[-1] if shared else None)
        run._snapshots = thinned(shared[:-1] if run._complete else shared, first_cut=experiment._first_cut)
        return run
