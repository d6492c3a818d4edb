"""Packing work for other processes, and their results for the way back.

cloudpickle carries functions and classes defined in a notebook, which the worker could not import.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle

from workbench._studies.worker import Outcome, Worker
from workbench._training.experiment import Experiment


def pack(value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"the experiment cannot be sent to the executor's workers ({error}): "
            "a criterion may only refer to things that can be pickled"
        ) from error


def _held_by_driver(experiment: Experiment) -> dict[str, object]:
    held: dict[str, object] = {"experiment": experiment, "data": experiment.data}
    if experiment.pruning is not None and callable(experiment.pruning.criterion):
        held["criterion"] = experiment.pruning.criterion
    return held


def pack_outcome(outcome: Outcome) -> bytes:
    """Pickle an outcome with mere names for what the driver already holds, above all the data."""
    assert outcome.run is not None
    names = {id(value): name for name, value in _held_by_driver(outcome.run.experiment).items()}

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> str | None:
            return names.get(id(value))

    buffer = io.BytesIO()
    Packer(buffer).dump(outcome)
    return buffer.getvalue()


def unpack_outcome(packed: bytes, experiment: Experiment) -> Outcome:
    held = _held_by_driver(experiment)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: Any) -> object:
            return held[name]

    outcome: Outcome = Unpacker(io.BytesIO(packed)).load()
    return outcome


def train_packed(worker: Worker, packed_job: bytes, threads: int, keep_going: Callable[[float], bool]) -> bytes:
    return pack_outcome(worker.train(pickle.loads(packed_job), threads, keep_going))
