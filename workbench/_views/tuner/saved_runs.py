"""What the Tuner knows of its runs, kept in the notes of their files so that it outlasts the kernel."""

import dataclasses
from contextlib import suppress
from typing import Any

from workbench._training.experiment import Experiment, Run, record_of
from workbench._training.folder import RunFolder
from workbench._views.tuner.curves import Repeats
from workbench._views.tuner.notes import Note
from workbench._views.tuner.run_list import Entry, Result, RunList


def save_entry(folder: RunFolder, entry: Entry) -> None:
    repeats = entry.repeats and dataclasses.asdict(entry.repeats)
    notes = {"number": entry.number, "label": entry.label, "pinned": entry.pinned, "repeats": repeats}
    entry.file_name = entry.file_name or folder.new_family_name(entry.run.experiment)
    folder.save(entry.run, entry.file_name, {"tuner": notes})


def load_entries(folder: RunFolder, experiment: Experiment, runs: RunList) -> list[Note]:
    """Fill the list. A file that cannot be used gets a note, and is left where it is."""
    notes = []
    for name in folder.family_names(experiment):
        try:
            _add(folder.load_of_family(name, experiment), name, runs)
        except (OSError, ValueError) as error:
            notes.append(Note("warning", f"{name} was skipped: {error}"))
    runs.chosen = runs.entries[-1] if runs.entries else None
    return notes


def _add(run: Run, file_name: str, runs: RunList) -> None:
    result, saved = Result.of(run), record_of(run).notes.get("tuner")
    twin = runs.find(run.experiment.pruning) if record_of(run).other_channel_rule is None else None
    if twin:  # Two Tuners each trained it.
        if twin.run.step >= run.step:
            return
        runs.remove(twin)

    def remembered(name: str, kind: type) -> Any:
        value = saved.get(name) if isinstance(saved, dict) else None
        return value if type(value) is kind else None

    entry = runs.add(run, number=remembered("number", int), label=remembered("label", str))
    entry.result, entry.file_name, entry.pinned = result, file_name, bool(remembered("pinned", bool))
    with suppress(KeyError, TypeError, ValueError):
        entry.repeats = Repeats.from_json(remembered("repeats", dict))
