"""Tells whether a module still trains as it did when a run was kept in a folder.

The key that names the run knows only the tensors, the layers' plain attributes and the source of the classes. Two
checks cover the rest. The settings that forward can read are compared with those in the run's notes, which finds one
that acts late or rarely. The first steps are trained again, which needs no notes and finds a change wherever it lies.
"""

from typing import Any

import numpy as np

from workbench._data.dataset import samples_of
from workbench._graph.store import Doubles
from workbench._training.backends.module import ModuleBackend
from workbench._training.backends.module_trials import memoized
from workbench._training.optimizers import rates
from workbench._training.pieces import pieces
from workbench._training.record import RunRecord
from workbench._training.steps import Shuffle

_NOTE = "module"
_REPLAYED_STEPS = 4
_TOLERANCE = 1e-4


def module_notes(record: RunRecord) -> dict[str, Any]:
    """What `check_module` needs in a run's notes. Notes that it has already are kept, as they are of its module."""
    if not isinstance(backend := record.setup.backend, ModuleBackend):
        return {}
    return {_NOTE: record.notes.get(_NOTE) or {"device": backend.info.device, "settings": _settings(backend)}}


def check_module(record: RunRecord) -> None:
    """Raise a ValueError if the module that a run was loaded with would not have trained that run."""
    if not isinstance(backend := record.setup.backend, ModuleBackend):
        return
    note = record.notes.get(_NOTE, {"device": "cpu", "settings": {}})
    if not isinstance(note, dict) or not isinstance(saved := note.get("settings"), dict):
        raise ValueError("its notes on the module are damaged")
    if saved and (changed := [path for path, now in _settings(backend).items() if saved.get(path, now) != now]):
        raise ValueError(f"a setting of the module has changed ({changed[0]})")
    # Another kind of device draws other random numbers.
    is_same_device = str(note.get("device")).partition(":")[0] == backend.info.device.partition(":")[0]
    if is_same_device and _losses_differ(record):
        raise ValueError("the module has changed: its first steps now have other losses")


def _settings(backend: ModuleBackend) -> dict[str, str]:
    """A digest of each setting that the module's forward can read, by its path."""
    from workbench._engines.torch.inspection.settings import settings_of

    mutable = memoized(backend.model, "mutable paths", lambda: _mutable_paths(backend))
    return {
        path: digest
        for path, digest in settings_of(backend.info.module).items()
        if path not in mutable and not path.startswith(tuple(it + separator for it in mutable for separator in ".["))
    }


def _mutable_paths(backend: ModuleBackend) -> set[str]:
    """The paths of what forward itself changes, such as a count of its calls. Those are no settings."""
    from workbench._engines.torch.inspection.settings import settings_of
    from workbench._engines.torch.runner import Runner

    runner = Runner(backend.info, backend.info.start, backend.module_traits())
    before = settings_of(runner.module)
    runner.run_in_both_modes(next(pieces(samples_of(backend.data)[0], min(2, backend.batch_size))))
    after = settings_of(runner.module)
    return {path for path, _ in before.items() ^ after.items()}


def _losses_differ(record: RunRecord) -> bool:
    """Whether the run's first steps have other losses when they are trained again."""
    setup = record.setup
    log = record.log
    has_own_criterion = setup.pruning is not None and not isinstance(setup.pruning.criterion, str)
    can_cut = record.provenance.other_choice is None and not has_own_criterion
    steps = log.step if can_cut or setup.first_cut is None else min(log.step, setup.first_cut)
    rows = min(-(-_REPLAYED_STEPS // log.width), steps // log.width)
    if not rows:
        return False
    saved = log.trace_sums[:rows]
    now = _first_losses(record, rows)
    gap = np.abs(now - saved).max()
    if gap <= _TOLERANCE * log.width * np.abs(saved).max():
        return False
    # A module that draws from Python's or NumPy's generator never repeats itself.
    return not gap <= 30 * np.abs(now - _first_losses(record, rows)).max()


def _first_losses(record: RunRecord, rows: int) -> Doubles:
    """The sums of the first rows of the trace, as they would be today."""
    setup = record.setup
    steps = np.arange(rows * record.log.width)
    session = setup.open_session(setup.backend.initial_state(), None)
    batches = Shuffle(setup.train_size, setup.steps.batch_size, setup.seed).batches(0, len(steps))
    learning_rates = rates(setup.optimizer.lr, steps, setup.total_steps)
    losses = []
    for step in range(len(steps)):
        if setup.pruner is not None and step in setup.pruner.steps:
            session.apply(setup.pruner.edit(session, step, batches[step]))
        losses.append(session.train(step, batches[step : step + 1], learning_rates[step : step + 1])[0])
    return np.asarray(np.reshape(losses, (rows, -1)).sum(axis=1))
