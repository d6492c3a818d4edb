"""The training loop: hands the engine stretches of steps, and between them cuts, validates, saves and reports."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.session import Trainer
from workbench._engines.protocol import State
from workbench._forking import cached_property
from workbench._kernels.jit import on_compile
from workbench._training.errors import diverged
from workbench._training.meter import Meter
from workbench._training.optimizers import rates
from workbench._training.reports import Report
from workbench._training.scoring import pieces, pooled
from workbench._training.snapshots import Snapshot
from workbench._training.steps import Shuffle

if TYPE_CHECKING:
    from workbench._training.options import Options
    from workbench._training.run import Run


class Loop:
    """One call to train. It alone holds the engine's buffers, and lets go of them when it ends."""

    def __init__(self, run: Run, options: Options) -> None:
        self._run, self._options = run, options
        self._experiment = experiment = run.experiment
        self._end = experiment.total_steps if options.until_step is None else options.until_step
        self._pruner = experiment._pruner
        self._cut_steps = self._pruner.cut_steps if self._pruner else np.empty(0, np.int64)
        self._first_cut = experiment._first_cut
        self._cut_groups = self._pruner.cut_groups if self._pruner else ()
        self._shuffle = Shuffle(experiment._train_size, experiment.steps.batch_size, experiment.seed)
        self._meter = Meter(experiment, run.step, self._end)
        self._in_step = False  # whether the engine's state is ahead of the run's log, or not to be trusted

    @cached_property
    def _trainer(self) -> Trainer:
        experiment = self._experiment
        return Trainer(
            experiment._graph,
            self._run._latest.state,
            experiment.data._train_samples,
            batch_size=experiment.steps.batch_size,
            rule=experiment.optimizer._rule(),
            seed=experiment.seed,
            cut_groups=self._cut_groups,
        )

    def train(self) -> None:
        """Train until the end or a stop. Whatever is raised, the run is left with a log and a state that agree."""
        try:
            with on_compile(self._compiling):
                try:
                    self._advance()
                finally:
                    if not self._in_step and self._run._log is not self._run._latest.log:
                        self._run._latest = self._snapshot()
        finally:
            self._run._log = self._run._latest.log
            self.__dict__.pop("_trainer", None)  # a failed run keeps this frame, through its error

    def _compiling(self) -> None:
        self._meter.note_compiling()
        self._options.compiling()

    def _advance(self) -> None:
        run, batches = self._run, self._experiment._batches
        while not run._complete:
            step, boundary = run.step, (run._log.superbatches + 1) * batches
            if step == self._first_cut and step > run._latest.log.step and (step < boundary or self._is_last_cut(step)):
                run._keep(self._snapshot())
            if step == boundary:
                if not self._end_superbatch():
                    return
            elif step >= self._end or run._control.stopping:
                return
            else:
                self._train_stretch(step, min(boundary, self._end))

    def _is_last_cut(self, step: int) -> bool:
        return step == self._experiment.total_steps and len(self._cuts_within(step, step + 1)) > 0

    def _cuts_within(self, first: int, stop: int) -> NDArray[np.int64]:
        low, high = self._cut_steps.searchsorted((first, stop))
        return self._cut_steps[low:high]

    def _train_stretch(self, first: int, limit: int) -> None:
        if first == self._first_cut:
            self._meter.steps_per_call = 1  # steps that cut may be far slower than those timed so far
        stop = min(limit, first + self._meter.steps_per_call)
        cuts, targets = self._cuts_within(first, stop), None
        if len(cuts) and cuts[0] > first and (cuts[0] == self._first_cut or not self._cut_groups):
            stop = int(cuts[0])
        elif len(cuts) and self._pruner and self._cut_groups:
            targets = np.full((stop - first, len(self._cut_groups)), -1, np.int64)
            targets[cuts - first] = self._pruner.alive_targets(cuts)
        elif len(cuts):
            stop = int(cuts[1]) if len(cuts) > 1 else stop
            self._cut(first)
        self._in_step = True
        learning_rates = rates(self._experiment.optimizer.lr, np.arange(first, stop), self._experiment.total_steps)
        losses, alive = self._trainer.train(first, self._shuffle.batches(first, stop), learning_rates, targets)
        if not (finite := np.isfinite(losses)).all():
            raise diverged(f"the loss is {losses[finite.argmin()]} at step {first + finite.argmin()}")
        self._run._log = log = self._run._log.after_steps(losses, alive, self._meter.lap(stop - first))
        self._in_step = False
        self._report(lambda: self._meter.batch_report(log))

    def _cut(self, step: int) -> None:
        """Cut outside a stretch of steps. Until the scores are known, and may have failed, nothing has changed."""
        pruner, trainer = self._pruner, self._trainer
        if pruner and self._cut_groups:
            self._in_step = True
            trainer.cut(pruner.alive_targets(np.array([step], np.int64))[0])
        elif pruner:
            probe = trainer.probe(step, self._shuffle.batches(step, step + 1)[0]) if pruner.needs_probe else None
            cut = pruner.cut(step, trainer.weights(), probe)
            self._in_step = True
            if cut.masks or cut.cleared:
                trainer.apply_cut(cut.masks, cut.cleared)

    def _end_superbatch(self) -> bool:
        """Validate, keep a snapshot and report. False if a stop came first; a resumed run then validates again."""
        run, experiment = self._run, self._experiment
        if self._is_last_cut(run.step):
            self._cut(run.step)
        scores: list[tuple[int, float, float]] = []
        for piece in pieces(experiment._graph, experiment.data._validation_samples):
            if scores and run._control.stopping and not self._in_step:
                return False
            scores.append((len(piece), *self._trainer.evaluate(piece)))
        val_loss, val_accuracy = pooled(scores)
        self._in_step = True
        if not math.isfinite(val_loss):
            raise diverged(f"the validation loss is {val_loss} after {run.step} steps")
        snapshot, alive = self._snapshot(), self._trainer.alive()
        log = snapshot.log.after_validation(experiment._batches, val_loss, val_accuracy, alive, self._meter.lap())
        # The optimizer's moments are two thirds of a state, and a finished run has no use for them.
        state = State(snapshot.state.params) if run.step == experiment.total_steps else snapshot.state
        run._keep(Snapshot(state, log))
        self._in_step = False
        self._options.save_checkpoint(run)
        self._report(lambda: self._meter.superbatch_report(log))
        return True

    def _snapshot(self) -> Snapshot:
        was_in_step, self._in_step = self._in_step, True
        state = self._trainer.export()
        for node in self._experiment._graph.nodes:
            if not all(np.isfinite(state.params[node.name][key]).all() for key in node.parameter_shapes):
                raise diverged(f"layer {node.name!r} holds NaN or infinity after {self._run.step} steps")
        self._in_step = was_in_step
        return Snapshot(state, self._run._log)

    def _report(self, make: Callable[[], Report | None]) -> None:
        if self._options.report is not None and (report := make()) is not None:
            self._options.report(report)
