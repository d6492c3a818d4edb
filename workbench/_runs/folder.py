"""A folder of ordinary run files, for sweeps and Tuners. A file's name has a digest of what decided its run."""

import json
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from workbench._disk import FileKind, make_writable_folder, write_atomically
from workbench._network.metrics import functions_in
from workbench._runs.experiment import Experiment, Run, load_run, record_of, setup_of
from workbench._runs.module_changes import check_module, module_notes
from workbench._runs.run_file import differences, read_run, setup_key
from workbench._training.torch_model import TorchModel

_SUFFIX = ".safetensors"
_KEY_DIGITS = 32
_NOTES_FILE = FileKind("a run's notes", lambda start: True)  # Its name shows whose it is, even if it is damaged.


def experiment_key(experiment: Experiment) -> str | None:
    return setup_key(setup_of(experiment))


class RunFolder:
    """A folder in which studies and Tuners save their runs and find them again.

    A study asks for the run of one experiment. A Tuner asks for a *family*: the runs that differ only in pruning.
    """

    def __init__(self, directory: object, *, must_be_writable: bool) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"directory ({directory!r}) must be a path or None")
        self._path = Path(directory).expanduser().resolve()
        if self._path.exists() and not self._path.is_dir():
            raise ValueError(f"directory ({str(directory)!r}) must be a folder, but is a file")
        try:
            if must_be_writable:
                make_writable_folder(self._path)
        except OSError as error:
            raise ValueError(f"directory ({directory}) must be a folder that can be written to: {error}") from error
        self._path.mkdir(parents=True, exist_ok=True)
        # On other systems' disks and in archives, macOS puts a file `._NAME` of attributes beside each file.
        runs = (path for path in self._path.glob(f"*{_SUFFIX}") if not path.name.startswith("._"))
        self._names_by_key: dict[str, list[str]] = {}
        """The file names for each key. Modules that differ only in a setting share a key, so there may be several."""
        for path in sorted(runs):
            self._names_by_key.setdefault(path.stem.rpartition("-")[2], []).append(path.name)

    def find(self, experiment: Experiment) -> Run | None:
        """The finished run of this very experiment, if any. ValueError if its file is not what its name says."""
        key = experiment_key(experiment)
        if key is None or not (names := self._names_by_key.get(key[:_KEY_DIGITS])):
            return None
        for name in names[1:]:
            with suppress(ValueError):
                return self._finished(name, key, experiment)
        return self._finished(names[0], key, experiment)

    def _finished(self, name: str, key: str, experiment: Experiment) -> Run:
        try:
            run = self._load(name, experiment)
        except (OSError, ValueError) as error:
            raise ValueError(f"{name} could not be read ({error})") from error
        if record_of(run).notes.get("experiment_key") != key or run.status != "finished":
            raise ValueError(f"{name} holds another run than its name says")
        if record_of(run).provenance.other_choice is not None:
            raise ValueError(f"{name} was cut by another release's rule")
        return run

    def keep(self, run: Run, label: str) -> None:
        """Save a run for `find`. Files of its key that `find` could not use stay, as they may hold other runs."""
        key = experiment_key(run.experiment)
        # Nothing can tell whether a user's criterion has changed, so its runs get names that no look-up will match.
        short_key = key[:_KEY_DIGITS] if key else f"custom{secrets.token_hex(4)}"
        stem = re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_")[:40] or "run"
        names = self._names_by_key.setdefault(short_key, [])
        random_part = f"{secrets.token_hex(4)}-" if names else ""
        name = f"{stem}-seed{run.experiment.seed}-{random_part}{short_key}{_SUFFIX}"
        self.save(run, name, {"label": label, "experiment_key": key})
        names.append(name)

    def family_names(self, family: str) -> list[str]:
        return sorted(path.name for path in self._path.glob(f"tuner-{family:.12}-*{_SUFFIX}"))

    def names_outside(self, family: str) -> list[str]:
        """The files that Tuners have saved here for other families."""
        return sorted(set(self.family_names("*")) - set(self.family_names(family)))

    def latest_differences(self, names: list[str], experiment: Experiment) -> list[str]:
        """The arguments in which the newest of these runs differs from the experiment. Empty if that is not known."""
        with suppress(OSError, ValueError):
            for path in sorted((self._path / name for name in names), key=os.path.getmtime, reverse=True):
                if "found_for" not in (record := read_run(path)).notes:
                    return differences(record.setup, setup_of(experiment))
        return []

    def new_family_name(self, family: str) -> str:
        """A file name with a random end, so that Tuners that share a folder never overwrite each other's runs."""
        return f"tuner-{family:.12}-{secrets.token_hex(4)}{_SUFFIX}"

    def load_of_family(self, name: str, family: str, experiment: Experiment) -> Run:
        """Load a run of the family. One of another model belongs if its notes say that it was found for the family."""
        run = self._load(name, experiment)
        if family not in (record_of(run).notes.get("found_for"), family_key(run.experiment)):
            raise ValueError("it belongs to another experiment")
        return run

    def _load(self, name: str, experiment: Experiment) -> Run:
        model = experiment.model if isinstance(experiment.model, TorchModel) else None
        run = load_run(self._path / name, experiment.data, model=model, metrics=experiment.metrics)
        check_module(record_of(run))
        if (functions := functions_in(setup_of(experiment).metrics)) and run.status == "finished":
            # A key holds only their names.
            scores = run.evaluate(*experiment.data.validation)
            saved_scores = run.history.iloc[-1]
            for metric in functions:
                if not np.isclose(scores[metric], saved_scores[f"val_{metric}"], atol=0, equal_nan=True):
                    raise ValueError(f"the function of its metric {metric!r} has changed")
        return run

    def save(self, run: Run, name: str, notes: dict[str, Any]) -> None:
        record_of(run).notes = notes | module_notes(record_of(run))
        run.save(self._path / name)
        self._notes_path(name).unlink(missing_ok=True)

    def save_notes(self, run: Run, name: str, notes: dict[str, Any]) -> None:
        """Change some notes of a saved run. They go in a small file beside the run's, which may be large."""
        record_of(run).notes = record_of(run).notes | notes
        write_atomically(self._notes_path(name), json.dumps(notes).encode(), _NOTES_FILE)

    def load_notes(self, run: Run, name: str) -> None:
        """Give a run the notes that `save_notes` wrote, if there are any. ValueError if they cannot be read."""
        path = self._notes_path(name)
        try:
            record_of(run).notes = {**record_of(run).notes, **json.loads(path.read_bytes())}
        except FileNotFoundError:
            pass
        except (OSError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{path.name} could not be read ({error})") from error

    def _notes_path(self, name: str) -> Path:
        return (self._path / name).with_suffix(".json")

    def has(self, name: str) -> bool:
        return (self._path / name).exists()

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)
        self._notes_path(name).unlink(missing_ok=True)


def family_key(experiment: Experiment) -> str:
    """The key that all experiments share that differ from this one only in their pruning."""
    return str(experiment_key(experiment.replace(pruning=None)))
