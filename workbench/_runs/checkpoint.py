"""The file that a run rewrites as it trains. It takes the place only of an earlier state of the same run."""

import itertools
from contextlib import suppress
from pathlib import Path

import numpy as np

from workbench._data.dataset import fingerprint_of
from workbench._disk import PathLike, check_replaceable, checked_destination
from workbench._files.container import check_suffix
from workbench._files.values import pruning_to_json
from workbench._forking import Lock
from workbench._runs.run_file import RUN_FILE, read_run, write_run
from workbench._training.record import RunRecord, Snapshot

_write_lock = Lock()


class Checkpoint:
    """The `checkpoint=` of one call to train.

    Any other run that the file held when the call began is moved to a name beside it. If something else writes the
    file during the call, that is left alone, and this run goes to such a name instead.
    """

    def __init__(self, path: PathLike, until_step: int | None) -> None:
        self._until_step = until_step
        self._path = checked_destination("checkpoint", path)
        check_suffix("checkpoint", self._path)
        check_replaceable(self._path, RUN_FILE)
        self._initial_stamp = _stamp(self._path)
        self._written_stamp: tuple[int, ...] | None = None
        self._saved: Snapshot | None = None

    def save(self, record: RunRecord) -> None:
        if self._saved is record.latest:
            return
        with _write_lock:
            if (stamp := _stamp(self._path)) not in (None, self._written_stamp):
                saved = _same_run_in(self._path, record)
                if saved is None:
                    record.pending_warnings.append(self._make_room(stamp))
                elif _progress(saved) > _progress(record):
                    if record.latest.log.step != self._until_step:
                        return  # A script that was started again has not caught up with its earlier self.
                    self._make_room(stamp)
            self._saved = record.latest
            write_run(record, self._path)
            self._written_stamp = _stamp(self._path)

    def _make_room(self, stamp: tuple[int, ...] | None) -> str:
        """Give the file's content or this run a new name, and return a warning that says which."""
        spare = _new_file_beside(self._path)
        if stamp == self._initial_stamp:
            self._path.replace(spare)
            return f"checkpoint {self._path} held another run, which is now in {spare.name} beside it"
        message = f"something else wrote {self._path}, so this run is saved in {spare.name} beside it"
        self._path = spare
        return message


def _stamp(path: Path) -> tuple[int, ...] | None:
    """A value that changes whenever the file is written; None if it holds nothing."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return (status.st_ino, status.st_mtime_ns, status.st_size) if status.st_size else None


def _new_file_beside(path: Path) -> Path:
    """Make an empty file with a name like that one's, for what must be kept when two things want one name."""
    for number in itertools.count(1):
        spare = path.with_name(f"{path.stem}.kept-{number}{path.suffix}")
        with suppress(FileExistsError):
            spare.touch(exist_ok=False)
            break
    return spare


def _progress(record: RunRecord) -> tuple[int, int]:
    return record.latest.log.step, record.latest.log.superbatches


def _settings(record: RunRecord) -> tuple[object, ...]:
    setup = record.setup
    model = setup.layer_sizes, list(setup.metrics), fingerprint_of(setup.data)
    return *model, setup.steps, setup.optimizer, pruning_to_json(setup.pruning), setup.seed, record.notes


def _same_run_in(path: Path, record: RunRecord) -> RunRecord | None:
    """The file's run, if it has the same settings and had the same losses as far as both have come.

    The losses tell apart what a file cannot describe, such as two versions of a user's criterion or module.
    """
    try:
        saved = read_run(path)
    except (ValueError, MemoryError):
        return None
    if _settings(saved) != _settings(record):
        return None
    saved_log = saved.latest.log
    log = record.latest.log
    rows = min(saved_log.step, log.step) // log.width
    superbatches = min(saved_log.superbatches, log.superbatches)
    same_losses = np.array_equal(saved_log.trace_sums[:rows], log.trace_sums[:rows])
    same_scores = np.array_equal(saved_log.scores[:superbatches, :2], log.scores[:superbatches, :2])
    return saved if same_losses and same_scores else None
