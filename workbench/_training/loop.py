"""The training loop: hands a session stretches of steps, and between them edits, validates, saves and reports."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._data.dataset import samples_of
from workbench._data.part import Samples
from workbench._engines.loss_rule import LossRule
from workbench._engines.protocol import Evaluation, Session, State
from workbench._forking import cached_property
from workbench._graph.store import Ints
from workbench._network.metrics import functions_in
from workbench._network.predictions import OutputHead
from workbench._network.scores import score_predictions
from workbench._pruning.policy import Policy
from workbench._training.baseline_check import baseline_warnings
from workbench._training.evaluation import engine_predictions
from workbench._training.optimizers import rates
from workbench._training.pieces import combined, pieces
from workbench._training.record import DivergedError, RunRecord, Snapshot
from workbench._training.reports import ProgressMeter, Report
from workbench._training.steps import Shuffle

Progress = bool | Callable[[Report], object]


@dataclass
class TrainingOptions:
    """The options of one call to `run`, `resume` or `branch`, checked."""

    report: Callable[[Report], object] | None = None
    until_step: int | None = None
    save_checkpoint: Callable[[RunRecord], None] | None = None
    view: Any = None
    """The default progress view, which the call opens and must close."""


class Loop:
    """One call to train. It alone holds the engine's buffers, and lets go of them when it ends."""

    def __init__(self, record: RunRecord, options: TrainingOptions, warn: Callable[[list[str]], None]) -> None:
        setup = record.setup
        self._record = record
        self._options = options
        self._warn = warn
        self._setup = setup
        self._end = setup.total_steps if options.until_step is None else options.until_step
        self._policy: Policy | None = setup.pruner
        self._shuffle = Shuffle(setup.train_size, setup.steps.batch_size, setup.seed)
        self._meter = ProgressMeter(setup, record.log.step, self._end)
        self._is_dirty = False  # While it is set, the session disagrees with the log, and must not be saved.

    @cached_property
    def _session(self) -> Session:
        cuts = self._policy.magnitude_cuts if self._policy else None
        return self._setup.open_session(self._record.latest.state, cuts)

    def train(self) -> None:
        """Train until the end or a stop. Whatever is raised, the run is left with a log and a state that agree."""
        try:
            with self._setup.backend.on_compile(self._on_compile):
                try:
                    self._advance()
                finally:
                    if not self._is_dirty and self._record.live_log is not None:
                        self._record.latest = self._snapshot()
        finally:
            self._record.live_log = None
            self.__dict__.pop("_session", None)  # a failed run keeps this frame, through its error

    def _advance(self) -> None:
        record = self._record
        setup = self._setup
        while not record.complete:
            step = record.log.step
            boundary = (record.log.superbatches + 1) * setup.batches
            if step == setup.first_cut and record.live_log and (step < boundary or step == setup.total_steps):
                # Branches start from the last unpruned state, which no superbatch's end would keep here.
                record.keep(self._snapshot())
            if step == boundary:
                if not self._end_superbatch():
                    return
            elif step >= self._end or record.task.stopping:
                return
            else:
                self._train_steps(step, min(boundary, self._end))

    def _edits_within(self, first: int, stop: int) -> Ints:
        steps = self._policy.steps if self._policy else np.empty(0, np.int64)
        low, high = steps.searchsorted((first, stop))
        return steps[low:high]

    def _train_steps(self, first: int, limit: int) -> None:
        """Train from step `first` for one call to the session: at most up to `limit`, or to the next edit."""
        if first == self._setup.first_cut:
            self._meter.steps_per_call = 1  # steps that cut may be far slower than those timed so far
        stop = min(limit, first + self._meter.steps_per_call)
        for step in self._edits_within(first, stop)[:2].tolist():
            if step > first and (step == self._setup.first_cut or not self._session.applies_edits):
                stop = min(stop, step)
            elif not self._session.applies_edits:
                self._edit(step)
        self._is_dirty = True
        learning_rates = rates(self._setup.optimizer.lr, np.arange(first, stop), self._setup.total_steps)
        losses, alive = self._session.train(first, self._shuffle.batches(first, stop), learning_rates)
        if not (finite := np.isfinite(losses)).all():
            raise _diverged(f"the loss is {losses[finite.argmin()]} at step {first + finite.argmin()}")
        log = self._record.log.after_steps(losses, alive, self._meter.lap(stop - first))
        self._record.live_log = log
        self._is_dirty = False
        self._report(lambda: self._meter.batch_report(log))

    def _edit(self, step: int) -> None:
        """Apply the policy's edit for that step. If the policy raises, the session is as it was."""
        assert self._policy is not None
        edit = self._policy.edit(self._session, step, self._shuffle.batches(step, step + 1)[0])
        self._is_dirty = True
        self._session.apply(edit)

    def _on_compile(self) -> None:
        """Tell a view, the default one or any other that cares, why the next report is late."""
        self._meter.note_compiling()
        if callable(notify := getattr(self._options.report, "compiling", None)):
            notify()

    def _end_superbatch(self) -> bool:
        """Validate, keep a snapshot and report. False if a stop came first; a resumed run then validates again."""
        record = self._record
        setup = self._setup
        step = self._record.log.step
        if step == setup.total_steps and len(self._edits_within(step, step + 1)):
            uncut = self._snapshot()  # Weights that have diverged are to be named as that, not as scores that are NaN.
            if functions_in(setup.metrics):  # One of them may raise, and that must cost no steps.
                record.latest = uncut
            self._edit(step)
        evaluations: list[tuple[Samples, Evaluation]] = []
        with_outputs = bool(setup.metrics) or setup.spec.classes is not None
        for piece in pieces(samples_of(setup.data)[1], setup.backend.piece_size):
            if evaluations and record.task.stopping and not self._is_dirty:
                return False
            evaluations.append((piece, self._session.evaluate(piece, with_outputs=with_outputs)))
        scores = self._scores(evaluations)
        self._is_dirty = True
        snapshot = self._snapshot()
        alive = np.array(list(setup.alive(snapshot.state.params).values()))
        log = snapshot.log.after_validation(setup.batches, scores, alive, self._meter.lap())
        # The optimizer's moments are two thirds of a state, and a finished run has no use for them.
        state = State(snapshot.state.params) if step == setup.total_steps else snapshot.state
        record.keep(Snapshot(state, log))
        self._is_dirty = False
        if self._options.save_checkpoint is not None:
            self._options.save_checkpoint(record)
        self._report(lambda: self._meter.superbatch_report(log))
        return True

    @cached_property
    def _validation(self) -> tuple[OutputHead, LossRule]:
        output = self._setup.backend.output_head()
        return output, self._setup.validation_rule(output)

    def _scores(self, evaluations: list[tuple[Samples, Evaluation]]) -> list[float]:
        """The validation loss, the accuracy and each metric. Their warnings go to the run."""
        setup = self._setup
        step = self._record.log.step
        output, rule = self._validation
        loss, outputs = combined(evaluations, rule)
        if not math.isfinite(loss):
            self._is_dirty = True
            raise _diverged(f"the validation loss is {loss} after {step} steps")
        if outputs is None:
            return [loss, math.nan]
        targets = samples_of(setup.data)[1].targets
        predictions = engine_predictions(setup.spec, outputs, output)
        values, warnings = score_predictions(predictions, targets, setup.data.validation[1], setup.metrics, loss=loss)
        if step == setup.total_steps:
            warnings += baseline_warnings(targets, predictions, rule.weights)
        self._warn(warnings)
        return list(values.values())

    def _snapshot(self) -> Snapshot:
        was_dirty = self._is_dirty
        self._is_dirty = True
        state = self._session.export()
        if (name := self._setup.backend.diverged_layer(state.params)) is not None:
            raise _diverged(f"layer {name!r} holds NaN or infinity after {self._record.log.step} steps")
        self._is_dirty = was_dirty
        return Snapshot(state, self._record.log)

    def _report(self, make: Callable[[], Report | None]) -> None:
        if self._options.report is not None and (report := make()) is not None:
            self._options.report(report)


def _diverged(what: str) -> DivergedError:
    return DivergedError(f"training diverged: {what}; try a lower learning rate, or scale the inputs and targets")
