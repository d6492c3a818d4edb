"""A study's directory: one run file a finished run, named by a digest of all that decided it."""

import os
import re
import uuid
from pathlib import Path

from workbench._folders import make_writable_folder
from workbench._studies.plan import Label
from workbench._training.experiment import Experiment
from workbench._training.file import load_run
from workbench._training.run import Run
from workbench._training.serial import experiment_key

_SUFFIX = ".safetensors"
_DIGITS = 32


class Archive:
    def __init__(self, directory: object) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"directory ({directory!r}) must be a path")
        self._directory = Path(directory).expanduser().absolute()
        try:
            make_writable_folder(self._directory)
        except OSError as error:
            raise ValueError(f"directory ({directory}) must be a folder that can be written to: {error}") from error
        self._files = {path.stem.rpartition("-")[2]: path for path in self._directory.glob(f"*{_SUFFIX}")}

    def load(self, experiment: Experiment) -> Run | None:
        """The saved run of this very experiment, if any. ValueError if its file is not what its name says."""
        key = experiment_key(experiment)
        path = self._files.get(key[:_DIGITS]) if key else None
        if path is None:
            return None
        try:
            run = load_run(path, experiment.data)
        except (OSError, ValueError) as error:
            raise ValueError(f"{path.name} could not be read ({error})") from error
        if run._notes.get("experiment_key") != key or run.status != "finished":
            raise ValueError(f"{path.name} holds another run than its name says")
        return run

    def save(self, label: Label, run: Run) -> None:
        key = experiment_key(run.experiment)
        # Nothing can tell whether a user's criterion has changed, so its runs get names that no look-up will match.
        digits = key[:_DIGITS] if key else f"custom{uuid.uuid4().hex[:8]}"
        words = re.sub(r"[^A-Za-z0-9]+", "_", str(label)).strip("_")[:40] or "run"
        path = self._files.get(digits, self._directory / f"{words}-seed{run.experiment.seed}-{digits}{_SUFFIX}")
        run._notes = {**run._notes, "label": str(label), "experiment_key": key}
        run.save(path)
        self._files[digits] = path
