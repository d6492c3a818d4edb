"""The Tuner without its widgets: all its state, and what a user can ask of it that trains nothing."""

import os
import re
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from workbench._forking import repair_after_fork
from workbench._training.experiment import Experiment, setup_of, with_pruning
from workbench._training.folder import RunFolder
from workbench._training.graph_setup import GraphSetup
from workbench._training.torch_model import TorchModel
from workbench._views.tuner.curves import Plan
from workbench._views.tuner.job_queue import JobQueue
from workbench._views.tuner.notes import Activity, Note
from workbench._views.tuner.run_list import Entry, RunList, load_entries, save_entry
from workbench._views.tuner.settings import Settings

_QUICK_RUN_SECONDS = 4
_MULTIPLIES_A_SECOND = 4e10  # A cautious figure for two cores.
_STEP_OVERHEAD_SECONDS = 2e-5


def _is_quick(experiment: Experiment) -> bool:
    setup = setup_of(experiment)
    if not isinstance(setup, GraphSetup):
        return False  # Nothing is known of what a module's code costs.
    masks = setup.start_masks()
    multiplies = sum(np.count_nonzero(masks[node.name]) * node.weight_uses for node in setup.graph.weighted)
    step_seconds = 3 * multiplies * experiment.steps.batch_size / _MULTIPLIES_A_SECOND + _STEP_OVERHEAD_SECONDS
    return bool(step_seconds * experiment.total_steps <= _QUICK_RUN_SECONDS)


class TunerState:
    """The kernel's threads and the job queue's both change this, so each holds `lock` to change it or draw it."""

    def __init__(
        self, experiment: Experiment, directory: str | os.PathLike[str] | None = None, *, foreground: bool = False
    ) -> None:
        self.lock = threading.RLock()
        repair_after_fork(self, lambda state: setattr(state, "lock", threading.RLock()))
        self.listener: Callable[[], None] = lambda: None
        self.queue = JobQueue(foreground=foreground, on_change=self.notify, view=self)
        self.runs = RunList()
        self.activity = Activity()
        self.notes: list[Note] = []
        self.is_waited_for = False
        self.train_on_change = _is_quick(experiment)
        setup_of(experiment).prepare_costs()

        self.settings = Settings.suggested(experiment.total_steps)
        if experiment.pruning is None:
            experiment = experiment.replace(pruning=self.settings.pruning())
        assert experiment.pruning is not None
        self.settings = self.settings.showing(experiment.pruning)
        self.experiment = experiment
        self.plan = Plan.of(experiment)
        self.refusal: str | None = None
        """Why the controls mean nothing as they stand. `experiment` is then their last position that did."""

        self._folder = None if directory is None else RunFolder(directory, must_be_writable=False)
        if self._folder is not None:
            self.notes += [Note("warning", text) for text in load_entries(self._folder, experiment, self.runs)]

    def notify(self) -> None:
        with self.lock:
            self.listener()

    def restore(self, entry: Entry) -> None:
        """Put a run's settings in the controls."""
        with self.lock:
            if entry.pruning is None:
                return
            if entry.lacks_criterion:
                self.tell("warning", f"{entry.label} used a criterion of your own, which its file does not hold.")
            elif self.apply(self.settings.showing(entry.pruning)) and self.train_on_change:
                self.queue.drop_training()
            self.choose(entry)

    def adopt(self, experiment: Experiment) -> None:
        """Put a search's winner in the controls."""
        assert experiment.pruning is not None
        with self.lock:
            self.apply(self.settings.showing(experiment.pruning))
            self.notify()

    def apply(self, settings: Settings) -> bool:
        """Whether the controls now mean something else."""
        self.settings, was_refused = settings, self.refusal is not None
        try:
            pruning = settings.pruning()
            changed = pruning != self.experiment.pruning
            if changed:
                experiment = with_pruning(self.experiment, pruning)
                self.experiment, self.plan = experiment, Plan.of(experiment)
        except ValueError as error:
            self.refusal = str(error)
            return True
        self.refusal = None
        return changed or was_refused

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
            if entry in self.runs.entries:
                self.runs.chosen = entry
            self.notify()

    def toggle_pin(self, entry: Entry) -> None:
        with self.lock:
            entry.pinned = not entry.pinned
            self.store(entry)

    def rename(self, entry: Entry, label: str) -> None:
        with self.lock:
            if label != entry.label:
                self.runs.rename(entry, label)
                self.store(entry)

    def remove(self, entry: Entry) -> None:
        with self.lock:
            if entry.result is None:
                self.queue.drop_training()
            self.runs.remove(entry)
            try:
                if self._folder is not None and entry.file_name is not None:
                    self._folder.delete(entry.file_name)
            except OSError as error:
                self.tell("error", f"The file of {entry.label} could not be deleted: {error}")
            self.notify()

    def store(self, entry: Entry) -> None:
        """Show a change to an entry, and keep it in the directory if there is one."""
        with self.lock:
            self.notify()
            if self._folder is not None and entry.result is not None and entry in self.runs.entries:
                try:
                    save_entry(self._folder, entry)
                except (OSError, ValueError) as error:
                    self.tell("error", f"{entry.label} could not be kept in the directory: {error}")

    def suggested_file_name(self, *, network: bool = False) -> str:
        label = self.runs.chosen.label if self.runs.chosen else ""
        stem = re.sub(r"\W+", "-", label).strip("-")[:50] or "run"
        return f"{stem}-network.safetensors" if network else f"{stem}.safetensors"

    def save_chosen(self, path: str, *, network: bool = False) -> None:
        """Write the chosen run, or only its network, to a new file."""
        entry, self.notes = self.runs.chosen, []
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
            model = ", model=..." if isinstance(self.experiment.model, TorchModel) and not network else ""
            self.tell("info", f"Saved {entry.label}. Open it with wb.{opener}({str(target)!r}{model}).")
