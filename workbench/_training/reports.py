"""The reports that a run hands to its progress view, and the timing of one call to train, from which they come."""

import math
from dataclasses import dataclass, fields
from time import perf_counter

from workbench._training.log import Log, history_columns
from workbench._training.setup import Setup

_CALL_SECONDS = 0.05
_REPORT_SECONDS = 0.03
_MAX_GROWTH = 64
_MAX_SAMPLES_PER_CALL = 1 << 20


@dataclass(frozen=True)
class BatchReport:
    """A report of the progress within a superbatch, which a run passes to its `progress` function.

    One comes at least once in each superbatch, and otherwise about 20 times a second.

    Attributes:
        superbatch: The number of the superbatch, counted from 1.
        batches_done: The number of its batches that have trained.
        batches: The number of batches in a superbatch.
        samples_per_second: The speed of training in this superbatch.
        seconds_left: The estimated time to the end of this superbatch.
    """

    superbatch: int
    batches_done: int
    batches: int
    samples_per_second: float
    seconds_left: float


@dataclass(frozen=True)
class SuperbatchReport:
    """A report of a finished superbatch, which a run passes to its `progress` function after each validation.

    It holds the superbatch's row of `Run.history`, and two more times. Each of the experiment's metrics is an attribute
    too, as `val_NAME`.

    Attributes:
        superbatch: The number of the superbatch, counted from 1.
        step: The number of batches that the run has trained.
        loss: The mean training loss of the superbatch.
        val_loss: The loss on the validation data.
        val_accuracy: The accuracy on the validation data, or NaN for a regression.
        sparsity: The share that is pruned among the weights of the layers that are not excluded from pruning.
        target_sparsity: The sparsity that the schedule's formula gives for the last batch.
        lr: The learning rate of the last batch.
        seconds: The time that the superbatch took, including cuts, validation and any compilation.
        samples_per_second: The training samples of the superbatch, divided by `seconds`.
        total_seconds: The time since this call to `run`, `resume` or `branch` began.
        seconds_left: The estimated time to the end of this call, at its speed so far.
    """

    superbatch: int
    step: int
    loss: float
    val_loss: float
    val_accuracy: float
    sparsity: float
    target_sparsity: float
    lr: float
    seconds: float
    samples_per_second: float
    total_seconds: float
    seconds_left: float


Report = BatchReport | SuperbatchReport


def metrics_in(report: SuperbatchReport) -> dict[str, float]:
    """The values of the experiment's metrics in a report, by name."""
    own = {field.name for field in fields(report)}
    return {name.removeprefix("val_"): value for name, value in vars(report).items() if name not in own}


class ProgressMeter:
    """Times one call to train, makes its reports, and chooses how many steps the session gets at once."""

    def __init__(self, setup: Setup, first_step: int, end_step: int) -> None:
        self._setup = setup
        self._first_step = first_step
        self._end_step = end_step
        self._began = perf_counter()
        self._last_lap = self._began
        self._compiled = False
        self._compile_seconds = 0.0
        self._timed_steps = 0
        self._timed_seconds = 0.0
        self._reported_superbatch = 0
        self._reported_at = -math.inf
        self.steps_per_call = 1

    def note_compiling(self) -> None:
        self._compiled = True

    def lap(self, steps: int = 0) -> float:
        """The seconds since the last lap, in which `steps` were trained. A lap that compiled says nothing of speed."""
        now = perf_counter()
        seconds = max(now - self._last_lap, 1e-9)
        self._last_lap = now
        if self._compiled:
            self._compiled = False
            self._compile_seconds += seconds
        elif steps:
            self._timed_steps += steps
            self._timed_seconds += seconds
            limit = min(_MAX_GROWTH * self.steps_per_call, _MAX_SAMPLES_PER_CALL // self._setup.steps.batch_size)
            self.steps_per_call = max(1, min(limit, int(_CALL_SECONDS * steps / seconds)))
        return seconds

    def batch_report(self, log: Log) -> BatchReport | None:
        """A report of the superbatch in progress, or None if there was one a moment ago."""
        superbatch = log.superbatches + 1
        batches = self._setup.batches
        if self._reported_superbatch == superbatch and self._last_lap - self._reported_at < _REPORT_SECONDS:
            return None
        self._reported_superbatch = superbatch
        self._reported_at = self._last_lap
        done = log.step - log.superbatches * batches
        if self._timed_steps:
            step_seconds = self._timed_seconds / self._timed_steps
        else:
            step_seconds = max(self._last_lap - self._began, 1e-9) / (log.step - self._first_step)
        speed = self._setup.steps.batch_size / step_seconds
        return BatchReport(superbatch, done, batches, speed, (batches - done) * step_seconds)

    def superbatch_report(self, log: Log) -> SuperbatchReport:
        self._timed_steps = 0  # Pruning makes each superbatch faster than the last, so the timing starts anew.
        self._timed_seconds = 0.0
        columns = history_columns(self._setup, log, first_row=log.superbatches - 1)
        elapsed = perf_counter() - self._began
        step_seconds = (elapsed - self._compile_seconds) / max(1, log.step - self._first_step)
        row = {name: column.item() for name, column in columns.items()}
        metrics = {f"val_{name}": row.pop(f"val_{name}") for name in self._setup.metrics}
        report = SuperbatchReport(**row, total_seconds=elapsed, seconds_left=(self._end_step - log.step) * step_seconds)
        vars(report).update(metrics)
        return report
