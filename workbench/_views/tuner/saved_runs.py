"""Keeps a Tuner's runs in a directory, one ordinary run file each, so that they outlast the kernel."""

import contextlib
import dataclasses
import os
import secrets
from pathlib import Path
from typing import Any

from workbench._training.experiment import Experiment
from workbench._training.file import load_run
from workbench._training.serial import experiment_key
from workbench._views.tuner.curves import Repeats
from workbench._views.tuner.notes import Note
from workbench._views.tuner.run_list import Entry, Result, Shelf


class Archive:
    """Does nothing without a directory.

    File names start with a digest of the experiment less its pruning, and end at random. So Tuners that share a
    directory never overwrite each other's runs, and see only those that can be compared with their own.
    """

    def __init__(self, directory: str | os.PathLike[str] | None, experiment: Experiment) -> None:
        if directory is not None and not isinstance(directory, str | os.PathLike):
            raise TypeError(f"directory ({directory!r}) must be a path or None")
        self._directory = None if directory is None else Path(directory).expanduser().resolve()
        self._data = experiment.data
        if self._directory is not None:
            if self._directory.exists() and not self._directory.is_dir():
                raise ValueError(f"directory ({str(directory)!r}) must be a folder, but is a file")
            self._directory.mkdir(parents=True, exist_ok=True)
            self._key = experiment_key(experiment.replace(pruning=None))
            self._prefix = f"tuner-{self._key!s:.12}-"

    def load(self, shelf: Shelf) -> list[Note]:
        """Fill the shelf. A file that cannot be used gets a note, and is left where it is."""
        if self._directory is None:
            return []
        notes = []
        for path in sorted(self._directory.glob(f"{self._prefix}*.safetensors")):
            try:
                self._load(path, shelf)
            except (OSError, ValueError) as error:
                notes.append(Note("warning", f"{path.name} was skipped: {error}"))
        shelf.chosen = shelf.entries[-1] if shelf.entries else None
        return notes

    def _load(self, path: Path, shelf: Shelf) -> None:
        run = load_run(path, self._data)
        if experiment_key(run.experiment.replace(pruning=None)) != self._key:
            raise ValueError("it belongs to another experiment")
        result = Result.of(run)
        twin = shelf.find(run.experiment.pruning) if run._other_channel_rule is None else None
        if twin:  # Two Tuners each trained it.
            if twin.run.step >= run.step:
                return
            shelf.remove(twin)
        saved = run._notes.get("tuner")

        def remembered(name: str, kind: type) -> Any:
            value = saved.get(name) if isinstance(saved, dict) else None
            return value if type(value) is kind else None

        entry = shelf.add(run, number=remembered("number", int), label=remembered("label", str))
        entry.result, entry.file_name, entry.pinned = result, path.name, bool(remembered("pinned", bool))
        with contextlib.suppress(KeyError, TypeError, ValueError):
            entry.repeats = Repeats.from_json(remembered("repeats", dict))

    def save(self, entry: Entry) -> None:
        if self._directory is None:
            return
        repeats = entry.repeats and dataclasses.asdict(entry.repeats)
        entry.run._notes = {
            "tuner": {"number": entry.number, "label": entry.label, "pinned": entry.pinned, "repeats": repeats}
        }
        entry.file_name = entry.file_name or f"{self._prefix}{secrets.token_hex(4)}.safetensors"
        entry.run.save(self._directory / entry.file_name)

    def delete(self, entry: Entry) -> None:
        if self._directory is not None and entry.file_name is not None:
            (self._directory / entry.file_name).unlink(missing_ok=True)
