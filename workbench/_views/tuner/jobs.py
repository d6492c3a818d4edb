"""What the Tuner trains, as requests and the jobs that answer them: a run, a repeat on several seeds, a search."""

from collections.abc import Callable
from functools import partial
from typing import Any

from workbench._studies.search import search
from workbench._studies.study import Handle, study_of, verdict_of
from workbench._studies.sweep import sweep
from workbench._training.experiment import Experiment, record_of, with_pruning
from workbench._training.task import refuse_after_interrupt
from workbench._views.tuner.curves import Repeats
from workbench._views.tuner.job_queue import Job, Kind
from workbench._views.tuner.notes import Activity, Quiet
from workbench._views.tuner.run_list import Entry, Result
from workbench._views.tuner.state import TunerState

REPEAT_SEEDS = 5
SEARCH_TRIALS = 20
SEARCH_SEEDS = 2
# A slider does not tell when it is let go, so a pause this long counts as that.
SETTLE_SECONDS = 0.12


def move(state: TunerState, *, held: bool = False, released: bool = False, **changes: Any) -> None:
    """Change settings. Only a chart's handle can tell that it is still `held`, or was `released`."""
    with state.lock:
        changed = state.apply(state.settings.moved(**changes))
        state.notify()
    if not state.train_on_change:
        return
    if state.refusal or (held and changed):
        state.queue.drop_training()
    elif released or changed:
        train(state, delay=0 if released else SETTLE_SECONDS)


def train(state: TunerState, *, delay: float = 0.0) -> None:
    current = state.queue.current
    if not (current and current.kind == "train" and not current.cancelled and state.activity.of is state.experiment):
        _submit(state, "train", partial(_train, state, state.experiment), delay)


def repeat(state: TunerState) -> None:
    """Repeat the chosen run on several seeds; with none chosen, or only the baseline, the controls' settings."""
    chosen = state.runs.chosen
    own = chosen is not None and chosen.number and not chosen.lacks_criterion
    _submit(state, "repeat", partial(_repeat, state, chosen.run.experiment if chosen and own else state.experiment))


def find_best(state: TunerState) -> None:
    _submit(state, "search", partial(_find_best, state, state.experiment))


def _submit(state: TunerState, kind: Kind, action: Callable[[Job], None], delay: float = 0.0) -> None:
    def guarded(job: Job) -> None:
        # What a thread raises or prints appears nowhere in a notebook.
        state.notes = []
        try:
            action(job)
        except Exception as error:
            state.activity = Activity()
            state.tell("error", f"{type(error).__name__}: {error}")

    refuse_after_interrupt()
    if state.refusal is None:
        state.queue.submit(Job(kind, guarded), delay=delay)
        state.notify()


def _train(state: TunerState, experiment: Experiment, job: Job) -> None:
    """The answer first, and then the dense baseline if it is still missing."""
    entry = _complete(state, experiment, experiment, job)
    dense = state.runs.find(None)
    if entry.run.status == "finished" and not job.cancelled and (dense is None or dense.run.status == "stopped"):
        _complete(state, with_pruning(experiment, None), experiment, job)
    state.activity.of = None


def _complete(state: TunerState, experiment: Experiment, request: Experiment, job: Job) -> Entry:
    """See to it that the list holds this experiment's run, doing as few steps as possible."""
    runs, pruning = state.runs, experiment.pruning
    activity = Activity(of=request)
    options: dict[str, Any] = {"progress": activity, "background": True}
    with state.lock:
        entry, source = runs.find(pruning), None
        if entry is not None and entry.run.status == "finished":
            state.activity = Activity(of=request, entry=entry, detail="was trained already")
            state.choose(entry)
            return entry
        is_new = entry is None
        if entry is not None and entry.run.status == "stopped":
            activity.detail = f"resumed at step {entry.run.step}"
            run = entry.run.resume(**options)
        elif source := runs.best_source(pruning):
            run = source.run.branch(pruning, **options)
            activity.detail = f"shares its first {run.reused_steps} steps with {source.label}"
        else:
            run = experiment.run(**options)
        entry = activity.entry = entry or runs.add(run)
        entry.run, entry.result = run, None
        state.activity = activity
        if pruning is not None:
            runs.chosen = entry

    try:
        job.follow(record_of(run).task, state.notify)
    finally:
        with state.lock:
            if job.cancelled == "outdated" and is_new and run.status == "stopped" and pruning is not None:
                runs.remove(entry)
                state.activity = Activity()
            else:
                runs.keep_snapshots(filter(None, [source, entry]))
                _record(state, entry)
    return entry


def _record(state: TunerState, entry: Entry) -> None:
    run = entry.run
    entry.result = Result.of(run)
    for old in state.runs.surplus():
        state.remove(old)
    state.store(entry)
    for message in record_of(run).warnings:
        if entry.number and message not in state.plan.warnings:
            state.tell("warning", f"{entry.label}: {message}")
    if (error := record_of(run).task.error) is not None:
        state.tell("error", f"{entry.label} failed. {type(error).__name__}: {error}")


def _repeat(state: TunerState, experiment: Experiment, job: Job) -> None:
    _train(state, experiment, job)
    entry, dense = state.runs.find(experiment.pruning), state.runs.find(None)
    if job.cancelled or entry is None or dense is None or entry.run.status != "finished":
        return
    seeds = [experiment.seed + index for index in range(REPEAT_SEEDS)]
    labels = {dense.label: dense, entry.label: entry}
    variants = {label: repeated.pruning for label, repeated in labels.items()}
    study = sweep(experiment, variants, seeds=seeds, progress=Quiet(), background=True)
    if not _follow(state, job, study, f"Repeating {entry.label} and the baseline on {REPEAT_SEEDS} seeds"):
        return
    for label, repeated in labels.items():
        runs = [run for (name, _), run in study.runs.items() if name == label and run.status == "finished"]
        if len(runs) >= 2:
            repeated.repeats = Repeats.of(runs)
            state.store(repeated)
    state.tell("info", verdict_of(study))


def _find_best(state: TunerState, experiment: Experiment, job: Job) -> None:
    study = search(experiment, trials=SEARCH_TRIALS, seeds=SEARCH_SEEDS, progress=Quiet(), background=True)
    if not _follow(state, job, study, f"Trying {SEARCH_TRIALS} schedules"):
        return
    state.queue.drop_training()  # Asked for while the search ran, for settings that the winner now replaces.
    state.adopt(study.best)
    state.tell("info", verdict_of(study))
    _train(state, study.best, job)


def _follow(state: TunerState, job: Job, handle: Handle, title: str) -> bool:
    """Show a study's progress until it ends. True if it finished."""
    study = study_of(handle)

    def frame() -> None:
        state.activity.study = study.tally.report
        state.notify()

    state.activity = Activity(detail=title, study=study.tally.report)
    job.follow(study.task, frame)
    state.activity = Activity(detail=f"{title}: {study.status}", study=study.tally.report)
    if study.task.error is not None:
        raise study.task.error
    for message in study.messages:
        state.tell("warning", message)
    return study.status == "finished"
