"""A Tuner's runs in a folder: each is an ordinary run file, and what the Tuner knows of it is in its notes."""

import dataclasses
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from workbench._disk import PathLike
from workbench._files.migrations import OTHER_KEY_ADVICE
from workbench._notices import counted, listed
from workbench._runs.experiment import Experiment, Run, record_of
from workbench._runs.folder import RunFolder, family_key
from workbench._views.tuner.model.curves import Repeats
from workbench._views.tuner.model.fits import Fit
from workbench._views.tuner.model.notes import Note
from workbench._views.tuner.model.objective import Objective
from workbench._views.tuner.model.run_list import Entry, RunList, RunSummary


class Directory:
    """Saves, deletes and loads the files of one Tuner's runs."""

    def __init__(self, path: PathLike, experiment: Experiment, runs: RunList, objective: Objective) -> None:
        self._folder = RunFolder(path, must_be_writable=False)
        self._experiment = experiment
        self._family = family_key(experiment)
        self._runs = runs
        self._objective = objective
        self._written: WeakKeyDictionary[Entry, tuple[Run, int]] = WeakKeyDictionary()
        """The run that each entry's file holds, and its step."""

    def save(self, entry: Entry) -> None:
        """Write the run's file or, if that is up to date, only the notes."""
        notes = {name: getattr(entry, name) for name in ("number", "label", "pinned", "verdicts")}
        notes |= {"repeats": entry.repeats and dataclasses.asdict(entry.repeats), "last_number": self._runs.last_number}
        notes["fit"] = entry.fit and entry.fit.to_json()
        entry.file_name = name = entry.file_name or self._folder.new_family_name(self._family)
        if self._written.get(entry) == (entry.run, entry.run.step) and self._folder.has(name):
            self._folder.save_notes(entry.run, name, {"tuner": notes})
            return
        found_for = {"found_for": self._family} if entry.is_fitted else {}
        self._folder.save(entry.run, name, {"tuner": notes, **found_for})
        self._written[entry] = entry.run, entry.run.step

    def delete(self, entry: Entry) -> None:
        if entry.file_name is not None:
            self._folder.delete(entry.file_name)
        saved = [other for other in self._runs.entries if other.file_name is not None and other.result is not None]
        if saved and saved[-1].number < entry.number:
            self.save(saved[-1])  # So that some file remembers that this number is used.

    def load(self) -> list[Note]:
        """Fill the list, and return a note on each file that cannot be used, and one on other experiments' runs."""
        notes = []
        loaded = []
        for name in self._folder.family_names(self._family):
            try:
                run = self._folder.load_of_family(name, self._family, self._experiment)
            except (OSError, ValueError) as error:
                notes.append(Note("warning", f"{name} was skipped: {error}"))
                continue
            loaded.append((run, name))
            try:
                self._folder.load_notes(run, name)
            except ValueError as error:
                notes.append(Note("warning", f"{error}, so a run may have lost its label, pin or verdicts."))
        if others := self._folder.names_outside(self._family):
            notes.append(Note("info" if loaded else "warning", self._describe_others(others)))
        # First, so that a run whose number is taken cannot be given that of one that is still to come.
        self._runs.last_number = max([0, *(_saved_note(run, "number", int) or 0 for run, _ in loaded)])
        for run, name in loaded:
            self._add(run, name)
        used = (_saved_note(run, "last_number", int) or 0 for run, _ in loaded)
        self._runs.last_number = max([self._runs.last_number, *used])
        self._runs.chosen = self._runs.entries[-1] if self._runs.entries else None
        return notes

    def _describe_others(self, names: list[str]) -> str:
        differences = self._folder.latest_differences(names, self._experiment)
        sentences = [f"The directory has {counted(len(names), 'run')} that this table does not show."]
        reason = f" (the latest differs in its {listed(differences)})" if differences else ""
        sentences.append(f"Each belongs to another experiment{reason}, and comes back in a Tuner on that experiment.")
        return " ".join([*sentences, OTHER_KEY_ADVICE] if differences == ["data"] else sentences)

    def _add(self, run: Run, file_name: str) -> None:
        runs = self._runs
        fit = Fit.from_json(_saved_note(run, "fit", dict)) if "found_for" in record_of(run).notes else None
        twin = (
            runs.find(run.experiment.pruning)
            if record_of(run).provenance.other_choice is None and fit is None
            else None
        )
        number = _saved_note(run, "number", int)
        label = _saved_note(run, "label", str)
        entry = Entry(number or 0, label or f"run {number or 0}", run, pinned=bool(_saved_note(run, "pinned", bool)))
        entry.verdicts = {name: str(text) for name, text in (_saved_note(run, "verdicts", dict) or {}).items()}
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            entry.repeats = Repeats.from_json(_saved_note(run, "repeats", dict))
        if twin and not (twin.number and twin.is_kept and entry.is_kept):  # Two Tuners each trained it.
            if _retention_key(twin) >= _retention_key(entry):
                return
            runs.remove(twin)
        added = runs.add(run, number=number, label=label if label != f"run {number}" else None, fit=fit)
        added.pinned = entry.pinned
        added.verdicts = entry.verdicts
        added.repeats = entry.repeats
        added.result = RunSummary.of(run, fit, self._objective)
        added.file_name = file_name
        self._written[added] = run, run.step


def _retention_key(entry: Entry) -> tuple[int, bool, bool]:
    """A key that is higher for the one to keep, of two runs with the same settings."""
    return entry.run.step, entry.repeats is not None, entry.is_kept


def _saved_note(run: Run, name: str, kind: type) -> Any:
    """One of the Tuner's notes in a run's file, or None if it is missing or of another type."""
    saved = record_of(run).notes.get("tuner")
    value = saved.get(name) if isinstance(saved, dict) else None
    return value if type(value) is kind else None
