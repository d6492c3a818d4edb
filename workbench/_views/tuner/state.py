"""The Tuner without its widgets: all its state, and all that a user can ask of it."""

import os
import re
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from workbench._forking import repair_after_fork
from workbench._training.experiment import Experiment
from workbench._training.interrupts import note_interrupt, refuse_after_interrupt, showing_wait
from workbench._training.network import Network
from workbench._views.tuner import jobs
from workbench._views.tuner.curves import Plan
from workbench._views.tuner.job_queue import Job, Kind, Worker
from workbench._views.tuner.notes import Activity, Note
from workbench._views.tuner.run_list import Entry, Shelf
from workbench._views.tuner.saved_runs import Archive
from workbench._views.tuner.settings import Settings

# A slider does not tell when it is let go, so a pause this long counts as that.
SETTLE_SECONDS = 0.12

_QUICK_RUN_SECONDS = 4
_MULTIPLIES_A_SECOND = 4e10  # A cautious figure for two cores.
_STEP_OVERHEAD_SECONDS = 2e-5


def _is_quick(experiment: Experiment) -> bool:
    multiplies = Network(experiment._graph, experiment._initial_state().params).summary()["multiplies"].sum()
    step_seconds = 3 * multiplies * experiment.steps.batch_size / _MULTIPLIES_A_SECOND + _STEP_OVERHEAD_SECONDS
    return bool(step_seconds * experiment.total_steps <= _QUICK_RUN_SECONDS)


class Session:
    """The kernel's threads and the worker's both change this, so each holds `lock` to change it or draw it."""

    def __init__(
        self, experiment: Experiment, directory: str | os.PathLike[str] | None = None, *, foreground: bool = False
    ) -> None:
        self.lock = threading.RLock()
        repair_after_fork(self, lambda session: setattr(session, "lock", threading.RLock()))
        self.listener: Callable[[], None] = lambda: None
        self.worker = Worker(foreground=foreground, on_change=self.notify)
        self.shelf = Shelf()
        self.activity = Activity()
        self.notes: list[Note] = []
        self.is_waited_for = False
        self.train_on_change = _is_quick(experiment)

        self.settings = Settings.suggested(experiment.total_steps)
        if experiment.pruning is None:
            experiment = experiment.replace(pruning=self.settings.pruning())
        assert experiment.pruning is not None
        self.settings = self.settings.showing(experiment.pruning)
        self.experiment = experiment
        self.plan = Plan.of(experiment)
        self.refusal: str | None = None
        """Why the controls mean nothing as they stand. `experiment` is then their last position that did."""

        self.archive = Archive(directory, experiment)
        self.notes += self.archive.load(self.shelf)

    def notify(self) -> None:
        with self.lock:
            self.listener()

    def move(self, *, held: bool = False, released: bool = False, **changes: Any) -> None:
        """Change settings. Only a chart's handle can tell that it is still `held`, or was `released`."""
        with self.lock:
            changed = self._apply(self.settings.moved(**changes))
            self.notify()
        if not self.train_on_change:
            return
        if self.refusal or (held and changed):
            self.worker.drop_training()
        elif released or changed:
            self.train(delay=0 if released else SETTLE_SECONDS)

    def restore(self, entry: Entry) -> None:
        """Put a run's settings in the controls."""
        with self.lock:
            if entry.pruning is None:
                return
            if entry.lacks_criterion:
                self.tell("warning", f"{entry.label} used a criterion of your own, which its file does not hold.")
            elif self._apply(self.settings.showing(entry.pruning)) and self.train_on_change:
                self.worker.drop_training()
            self.choose(entry)

    def adopt(self, experiment: Experiment) -> None:
        """Put a search's winner in the controls."""
        assert experiment.pruning is not None
        with self.lock:
            self._apply(self.settings.showing(experiment.pruning))
            self.notify()

    def _apply(self, settings: Settings) -> bool:
        """Whether the controls now mean something else."""
        self.settings, was_refused = settings, self.refusal is not None
        try:
            pruning = settings.pruning()
            changed = pruning != self.experiment.pruning
            if changed:
                experiment = self.experiment._with_pruning(pruning)
                self.experiment, self.plan = experiment, Plan.of(experiment)
        except ValueError as error:
            self.refusal = str(error)
            return True
        self.refusal = None
        return changed or was_refused

    def train(self, *, delay: float = 0.0) -> None:
        current = self.worker.current
        if not (current and current.kind == "train" and not current.cancelled and self.activity.of is self.experiment):
            self._submit("train", partial(jobs.train, self, self.experiment), delay)

    def repeat(self) -> None:
        """Repeat the chosen run on several seeds; with none chosen, or only the baseline, the controls' settings."""
        chosen = self.shelf.chosen
        own = chosen is not None and chosen.number and not chosen.lacks_criterion
        self._submit("repeat", partial(jobs.repeat, self, chosen.run.experiment if chosen and own else self.experiment))

    def find_best(self) -> None:
        self._submit("search", partial(jobs.find_best, self, self.experiment))

    def _submit(self, kind: Kind, action: Callable[[Job], None], delay: float = 0.0) -> None:
        def guarded(job: Job) -> None:
            # What a thread raises or prints appears nowhere in a notebook.
            self.notes = []
            try:
                action(job)
            except Exception as error:
                self.activity = Activity()
                self.tell("error", f"{type(error).__name__}: {error}")

        refuse_after_interrupt()
        if self.refusal is None:
            self.worker.submit(Job(kind, guarded), delay=delay)
            self.notify()

    def wait(self) -> None:
        try:
            with showing_wait(self):
                self.worker.wait()
        except KeyboardInterrupt:
            note_interrupt()
            self.worker.stop()
            self.worker.wait()

    def waiting(self, is_waiting: bool) -> None:
        self.is_waited_for = is_waiting
        self.notify()

    def tell(self, level: str, text: str) -> None:
        with self.lock:
            if Note(level, text) not in self.notes:
                self.notes = [*self.notes[-4:], Note(level, text)]
            self.notify()

    def choose(self, entry: Entry) -> None:
        with self.lock:
            if entry in self.shelf.entries:
                self.shelf.chosen = entry
            self.notify()

    def toggle_pin(self, entry: Entry) -> None:
        with self.lock:
            entry.pinned = not entry.pinned
            self.store(entry)

    def rename(self, entry: Entry, label: str) -> None:
        with self.lock:
            if label != entry.label:
                self.shelf.rename(entry, label)
                self.store(entry)

    def remove(self, entry: Entry) -> None:
        with self.lock:
            if entry.result is None:
                self.worker.drop_training()
            self.shelf.remove(entry)
            try:
                self.archive.delete(entry)
            except OSError as error:
                self.tell("error", f"The file of {entry.label} could not be deleted: {error}")
            self.notify()

    def store(self, entry: Entry) -> None:
        """Show a change to an entry, and keep it in the directory if there is one."""
        with self.lock:
            self.notify()
            if entry.result is not None and entry in self.shelf.entries:
                try:
                    self.archive.save(entry)
                except (OSError, ValueError) as error:
                    self.tell("error", f"{entry.label} could not be kept in the directory: {error}")

    def suggested_file_name(self, *, network: bool = False) -> str:
        label = self.shelf.chosen.label if self.shelf.chosen else ""
        stem = re.sub(r"\W+", "-", label).strip("-")[:50] or "run"
        return f"{stem}-network.safetensors" if network else f"{stem}.safetensors"

    def save_chosen(self, path: str, *, network: bool = False) -> None:
        """Write the chosen run, or only its network, to a new file."""
        entry, self.notes = self.shelf.chosen, []
        if entry is None or entry.result is None:
            self.tell("warning", "Choose a run that has ended, and then save it.")
            return
        try:
            target = Path(path.strip() or self.suggested_file_name(network=network)).expanduser()
            if target.exists():
                self.tell("warning", f"{target} exists already and was left alone. Choose another name.")
                return
            (entry.run.network if network else entry.run).save(target)
        except (OSError, RuntimeError, ValueError) as error:
            self.tell("error", f"{entry.label} could not be saved: {error}")
        else:
            opener = "load_network" if network else "load_run"
            self.tell("info", f"Saved {entry.label}. Open it with wb.{opener}({str(target)!r}).")
