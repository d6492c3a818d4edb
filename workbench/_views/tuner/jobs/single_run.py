"""Training one run from the Tuner: the requests, and the jobs that answer them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from workbench._runs.experiment import Experiment, record_of, setup_of, with_pruning
from workbench._runs.folder import experiment_key
from workbench._views.tuner.model.fits import FIT_BUTTON, Fit, relabelled
from workbench._views.tuner.model.job_queue import Kind, TunerJob
from workbench._views.tuner.model.notes import Activity, UserError
from workbench._views.tuner.model.run_list import Entry, RunSummary
from workbench._views.tuner.model.state import TunerState

# A slider does not tell when it is let go, so a pause this long counts as that.
SETTLE_SECONDS = 0.08


def move(state: TunerState, *, held: bool = False, released: bool = False, **changes: Any) -> None:
    """Change settings. Only a chart's handle can tell that it is still `held`, or was `released`."""
    with state.lock:
        changed = state.apply(state.settings.with_changes(**changes))
        state.notify()
    if not state.train_on_change:
        return
    if state.settings_error or (held and changed):
        state.queue.drop_training()
    elif released or changed:
        train(state, delay=0 if released else SETTLE_SECONDS)


def train(state: TunerState, *, delay: float = 0.0) -> None:
    current = state.queue.current
    is_under_way = current and current.kind == "train" and not current.cancelled
    if state.settings_error is None and not (is_under_way and state.activity.request is state.experiment):
        submit(state, "train", partial(train_with_baseline, state, state.experiment), delay)


def submit(state: TunerState, kind: Kind, action: Callable[[TunerJob], object], delay: float = 0.0) -> None:
    """Queue a job, whose errors become notes in the panel."""

    def guarded(job: TunerJob) -> None:
        # What a thread raises or prints appears nowhere in a notebook.
        try:
            action(job)
        except UserError as error:
            state.add_note("warning", str(error))
        except Exception as error:
            state.add_note("error", f"{type(error).__name__}: {error}")
        finally:
            state.activity = Activity()
            if state.queue.interrupted:
                state.add_note("info", "Interrupted. wb.interrupted() gives the run or study that was stopped.")

    state.notes = []
    state.clear_file_problem()
    state.queue.submit(TunerJob(kind, guarded), delay=delay)
    state.notify()


def train_with_baseline(state: TunerState, experiment: Experiment, job: TunerJob) -> Entry:
    """Train the experiment, and then the dense baseline if it is still missing."""
    entry = _ensure_run(state, experiment, experiment, job)
    if entry.run.status == "finished":
        train_baseline(state, experiment, job)
    return entry


def train_baseline(state: TunerState, request: Experiment, job: TunerJob) -> None:
    dense = state.runs.dense
    if not job.is_outdated_after_settling() and not job.cancelled and (dense is None or dense.run.status == "stopped"):
        _ensure_run(state, with_pruning(request, None), request, job)


def _ensure_run(state: TunerState, experiment: Experiment, request: Experiment, job: TunerJob) -> Entry:
    """Make sure that the list holds this experiment's run, training as few steps as possible."""
    runs = state.runs
    pruning = experiment.pruning
    activity = Activity(request=request)
    options: dict[str, Any] = {"progress": activity, "background": True}
    with state.lock:
        entry = runs.find(pruning)
        source = None
        state.activity = activity
        if entry is not None and entry.run.status == "finished":
            state.choose(entry)
            return entry
        is_new = entry is None
        resumed_at = None
        if entry is not None and entry.run.status == "stopped":
            resumed_at = entry.run.step
            run = entry.run.resume(**options)
        elif source := runs.best_source(pruning):
            run = source.run.branch(pruning, **options)
        else:
            run = experiment.run(**options)
        entry = entry or runs.add(run)
        runs.replace_run(entry, run)
        entry.source = source.number if source else None
        entry.resumed_at = resumed_at
        if pruning is not None:
            runs.chosen = entry
    _await_run(state, entry, job, source, can_be_outdated=is_new and pruning is not None)
    return entry


def train_fitted(state: TunerState, experiment: Experiment, label: str, fit: Fit, job: TunerJob) -> Entry:
    """Make sure that the list holds the run of a model that was found for the budget."""
    key = experiment_key(experiment)
    activity = Activity()
    with state.lock:
        target = setup_of(experiment).target
        fitted = (it for it in state.runs.entries if it.is_fitted and it.metrics and it.found_for == target)
        if key and (known := next((entry for entry in fitted if experiment_key(entry.run.experiment) == key), None)):
            known.fit = fit
            known.result = RunSummary.of(known.run, fit, state.objective)
            known.verdicts = {button: text for button, text in known.verdicts.items() if button != FIT_BUTTON}
            state.runs.rename(known, relabelled(known.label, is_outdated=False))
            state.save_entry(known)
            state.choose(known)
            return known
        entry = state.runs.add(experiment.run(progress=activity, background=True), label=label, fit=fit)
        state.activity = activity
        state.choose(entry)
    _await_run(state, entry, job, None, can_be_outdated=False)
    return entry


def _await_run(state: TunerState, entry: Entry, job: TunerJob, source: Entry | None, *, can_be_outdated: bool) -> None:
    """Wait for a run to end, and then keep its result, or discard it if the controls have moved on."""
    try:
        job.follow(record_of(entry.run).task, state.notify)
    finally:
        is_outdated = job.is_outdated_after_settling()
        is_outdated |= job.cancelled == "outdated" and entry.run.status == "stopped"
        with state.lock:
            is_listed = entry in state.runs.entries
            if can_be_outdated and is_listed and is_outdated:
                state.runs.discard_outdated(entry)
            else:
                entry.result = RunSummary.of(entry.run, entry.fit, state.objective)
                state.runs.keep_snapshots(filter(None, [source, entry]))
                if entry.number and is_listed:
                    state.drop_surplus_runs()
                state.save_entry(entry)
