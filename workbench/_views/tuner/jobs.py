"""What the worker does for the Tuner's buttons: train, repeat on several seeds, and find the best schedule."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from workbench._studies.handle import Handle
from workbench._studies.search import search
from workbench._studies.sweep import sweep
from workbench._training.experiment import Experiment
from workbench._training.run import Run
from workbench._views.tuner.curves import Repeats
from workbench._views.tuner.job_queue import Job
from workbench._views.tuner.notes import Activity, Quiet
from workbench._views.tuner.run_list import Entry, Result

if TYPE_CHECKING:
    from workbench._views.tuner.state import Session

REPEAT_SEEDS = 5
SEARCH_TRIALS = 20
SEARCH_SEEDS = 2


def train(session: Session, experiment: Experiment, job: Job) -> None:
    """The answer first, and then the dense baseline if it is still missing."""
    entry = _complete(session, experiment, experiment, job)
    dense = session.shelf.find(None)
    if entry.run.status == "finished" and not job.cancelled and (dense is None or dense.run.status == "stopped"):
        _complete(session, experiment._with_pruning(None), experiment, job)
    session.activity.of = None


def _complete(session: Session, experiment: Experiment, request: Experiment, job: Job) -> Entry:
    """See to it that the shelf holds this experiment's run, doing as few steps as possible."""
    shelf, pruning = session.shelf, experiment.pruning
    activity = Activity(of=request)
    options: dict[str, Any] = {"progress": activity, "background": True}
    with session.lock:
        entry, source = shelf.find(pruning), None
        if entry is not None and entry.run.status == "finished":
            session.activity = Activity(of=request, entry=entry, detail="was trained already")
            session.choose(entry)
            return entry
        is_new = entry is None
        if entry is not None and entry.run.status == "stopped":
            activity.detail = f"resumed at step {entry.run.step}"
            run = entry.run.resume(**options)
        elif source := shelf.best_source(pruning):
            run = source.run.branch(pruning, **options)
            activity.detail = f"shares its first {run.reused_steps} steps with {source.label}"
        else:
            run = experiment.run(**options)
        entry = activity.entry = entry or shelf.add(run)
        entry.run, entry.result = run, None
        session.activity = activity
        if pruning is not None:
            shelf.chosen = entry

    try:
        job.follow(lambda: _join(run), run.stop, session.notify)
    finally:
        with session.lock:
            if job.cancelled == "outdated" and is_new and run.status == "stopped" and pruning is not None:
                shelf.remove(entry)
                session.activity = Activity()
            else:
                shelf.keep_snapshots(filter(None, [source, entry]))
                _record(session, entry)
    return entry


def _record(session: Session, entry: Entry) -> None:
    run = entry.run
    entry.result = Result.of(run)
    for old in session.shelf.surplus():
        session.remove(old)
    session.store(entry)
    for message in run._warnings:
        if entry.number and message not in session.plan.warnings:
            session.tell("warning", f"{entry.label}: {message}")
    if run._error is not None:
        session.tell("error", f"{entry.label} failed. {type(run._error).__name__}: {run._error}")


def _join(run: Run) -> None:
    with contextlib.suppress(BaseException):  # The run keeps its error, and the panel shows it.
        run.wait()


def repeat(session: Session, experiment: Experiment, job: Job) -> None:
    train(session, experiment, job)
    entry, dense = session.shelf.find(experiment.pruning), session.shelf.find(None)
    if job.cancelled or entry is None or dense is None or entry.run.status != "finished":
        return
    seeds = [experiment.seed + index for index in range(REPEAT_SEEDS)]
    labels = {dense.label: dense, entry.label: entry}
    variants = {label: repeated.pruning for label, repeated in labels.items()}
    study = sweep(experiment, variants, seeds=seeds, progress=Quiet(), background=True)
    if not _follow(session, job, study, f"Repeating {entry.label} and the baseline on {REPEAT_SEEDS} seeds"):
        return
    for label, repeated in labels.items():
        runs = [run for (name, _), run in study.runs.items() if name == label and run.status == "finished"]
        if len(runs) >= 2:
            repeated.repeats = Repeats.of(runs)
            session.store(repeated)
    session.tell("info", study._verdict())


def find_best(session: Session, experiment: Experiment, job: Job) -> None:
    study = search(experiment, trials=SEARCH_TRIALS, seeds=SEARCH_SEEDS, progress=Quiet(), background=True)
    if not _follow(session, job, study, f"Trying {SEARCH_TRIALS} schedules"):
        return
    session.worker.drop_training()  # Asked for while the search ran, for settings that the winner now replaces.
    session.adopt(study.best)
    session.tell("info", study._verdict())
    train(session, study.best, job)


def _follow(session: Session, job: Job, study: Handle, title: str) -> bool:
    """Show a study's progress until it ends. True if it finished."""

    def frame() -> None:
        session.activity.study = study._progress
        session.notify()

    session.activity = Activity(detail=title, study=study._progress)
    job.follow(study._study.join, study.stop, frame)
    session.activity = Activity(detail=f"{title}: {study._status}", study=study._progress)
    if study._error is not None:
        raise study._error
    for message in study._messages:
        session.tell("warning", message)
    return study._status == "finished"
