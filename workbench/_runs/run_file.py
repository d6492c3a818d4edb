"""A run as a file, and the key that tells one experiment from another: a digest of what the file holds of it."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench._checks import real_number, whole_number
from workbench._data.dataset import UnloadedData, class_counts_of, fingerprint_of
from workbench._disk import PathLike, write_atomically
from workbench._engines.protocol import State
from workbench._files import container
from workbench._files.container import Arrays, take
from workbench._files.keys import experiment_digest
from workbench._files.migrations import Provenance, abridged, pruning_rules, upgraded
from workbench._files.network import live_values, take_values
from workbench._files.values import (
    from_json,
    pruning_from_json,
    pruning_to_json,
    target_from_json,
    target_to_json,
    to_json,
)
from workbench._graph.store import GRADIENT_OF, Bools, Buffer, Params
from workbench._network.metrics import MissingFunction, functions_in
from workbench._quant.bits import bits_to_json
from workbench._runs.model_file import SavedModel, model_from_json, model_to_json, trained_to_json
from workbench._training.checks import checked_setup
from workbench._training.log import Log
from workbench._training.loss import Loss, is_default, loss_from_json, loss_to_json, teacher_of
from workbench._training.optimizers import Optimizer, update_rule
from workbench._training.record import DivergedError, RunRecord, Snapshot
from workbench._training.setup import Setup
from workbench._training.steps import Steps
from workbench._training.teacher import Teacher

RUN_FILE = container.file_kind("run")
_LOG_ARRAYS = ("trace_sums", "trace_alive", "scores", "alive")
_TEACHER = "teacher/outputs"
_ARGUMENTS = ("data", "steps", "optimizer", "seed", "loss", "metrics", "frozen")
_LAYER_KEYS = ("model", "nodes", "module")


def _moment_buffers(params: Params) -> Iterator[tuple[str, str, Buffer, Bools | None]]:
    """For each buffer that may have moments: their name in a file, the layer, the buffer and its mask."""
    for layer, store in params.items():
        for key in GRADIENT_OF:
            if key in store:
                mask = store.get(Buffer.MASK) if key == Buffer.WEIGHTS else None
                yield f"moments/{layer}/{key.name.lower()}", layer, key, mask


def write_run(record: RunRecord, path: PathLike) -> None:
    container.check_suffix("path", path)
    snapshot = record.latest
    error = record.task.error
    state = snapshot.state
    log = snapshot.log
    experiment, arrays = _setup_to_json(record.setup)
    findings, trained = trained_to_json(record.setup.backend, state.params)
    arrays |= trained
    if (teacher := teacher_of(record.setup.loss)) is not None:
        arrays[_TEACHER] = teacher.outputs(record.setup.data)
    for name, layer, key, mask in _moment_buffers(state.params):
        if (layer, key) in state.moments:
            arrays[name] = live_values(state.moments[layer, key], mask)
    arrays |= {f"log/{name}": getattr(log, name) for name in _LOG_ARRAYS}
    contents = {
        "experiment": abridged(experiment | findings)
        | target_to_json(record.setup.target)
        | bits_to_json(record.setup.four_bit),
        "step": log.step,
        "superbatches": log.superbatches,
        "trace_width": log.width,
        "open_loss": log.open_loss,
        "open_seconds": log.open_seconds,
        "reused_steps": record.reused_steps,
        "error": None if error is None else {"type": type(error).__name__, "message": str(error)},
        "warnings": list(record.warnings),
        "notes": record.notes,
    }
    record.provenance.write_into(contents, arithmetic=record.setup.backend.arithmetic_version(log.trace_alive))
    write_atomically(path, container.serialized("run", contents, arrays), RUN_FILE)


def read_run(path: PathLike) -> RunRecord:
    contents, arrays = container.read(path, "run")
    with container.blaming_file(path):
        contents = upgraded("run", contents)
        model = model_from_json(contents["experiment"], arrays)
        setup = _setup_from_json(contents["experiment"], model, arrays)
        record = RunRecord(
            setup,
            Snapshot(_read_state(setup, model.params, arrays), _read_log(setup, contents, arrays)),
            whole_number("reused_steps", contents["reused_steps"]),
            [str(message) for message in contents["warnings"]],
            dict(contents["notes"]),
        )
        has_cut = setup.pruning is not None and (record.complete or record.log.step > setup.pruning.schedule.start_step)
        arithmetic = setup.backend.arithmetic_version(record.log.trace_alive)
        record.provenance = Provenance.from_saved(contents, setup.pruner, has_cut=has_cut, arithmetic=arithmetic)
        if (error := contents["error"]) is not None:
            record.task.error = _restored_error(str(error["type"]), str(error["message"]))
    return record


def _restored_error(kind: str, message: str) -> Exception:
    if kind == DivergedError.__name__:
        return DivergedError(message)
    return RuntimeError(message if kind == RuntimeError.__name__ else f"{kind}: {message}")


def _read_state(setup: Setup, params: Params, arrays: Arrays) -> State:
    state = State(params)
    count = update_rule(setup.optimizer).moments
    for name, layer, key, mask in _moment_buffers(params):
        if name in arrays:
            state.moments[layer, key] = take_values(arrays, name, (count, *state.params[layer][key].shape), mask)
    return state


def _read_log(setup: Setup, saved: Any, arrays: Arrays) -> Log:
    step = whole_number("step", saved["step"])
    done = whole_number("superbatches", saved["superbatches"])
    if not done * setup.batches <= step <= min((done + 1) * setup.batches, setup.total_steps):
        raise ValueError(f"step {step} after {done} superbatches does not fit {setup.steps!r}")
    width = whole_number("trace_width", saved["trace_width"], minimum=1)
    sizes = list(setup.layer_sizes.values())
    if width > setup.total_steps:
        raise ValueError(f"trace_width ({width}) must be at most total_steps ({setup.total_steps})")
    rows = -(-step // width)
    log = Log(
        step,
        width,
        take(arrays, "log/trace_sums", np.float64, (rows,)),
        take(arrays, "log/trace_alive", np.int64, (rows, len(sizes))),
        take(arrays, "log/scores", np.float64, (done, 4 + len(setup.metrics))),
        take(arrays, "log/alive", np.int64, (done, len(sizes))),
        real_number("open_loss", saved["open_loss"]),
        real_number("open_seconds", saved["open_seconds"], minimum=0),
    )
    if any(((counts < 0) | (counts > sizes)).any() for counts in (log.trace_alive, log.alive)):
        raise ValueError("its counts of live weights do not fit the layers")
    return log


def _setup_to_json(setup: Setup) -> tuple[dict[str, Any], Arrays]:
    """All that decides a run's result. The order of the keys is part of an experiment's key."""
    saved, arrays = model_to_json(setup.backend)
    pruning = pruning_to_json(setup.pruning)
    functions = functions_in(setup.metrics)
    saved |= {
        "data": {"train_size": setup.train_size, "fingerprint": fingerprint_of(setup.data)},
        "steps": to_json(setup.steps),
        "optimizer": to_json(setup.optimizer),
        "pruning": None if pruning is None else pruning | pruning_rules(setup.pruner),
        "seed": setup.seed,
        "loss": None if is_default(setup.loss) else loss_to_json(setup.loss),
        "metrics": [{"function": name} if name in functions else name for name in setup.metrics],
        "frozen": list(setup.frozen),
    }
    if setup.loss.class_weight == "balanced":
        saved["data"]["class_counts"] = class_counts_of(setup.data)
    return saved, arrays


def _setup_from_json(saved: Any, model: SavedModel, arrays: Arrays) -> Setup:
    """A run's setup, without its data or the user's code, which `reattach.py` adds."""
    steps = from_json(saved["steps"], Steps)
    train_size = whole_number("train_size", saved["data"]["train_size"], minimum=steps.batch_size)
    fingerprint = str(saved["data"]["fingerprint"])
    loss = Loss()
    counts = []
    if saved["loss"] is not None:
        teacher = None
        if (digest := saved["loss"]["teacher"]) is not None:
            outputs = take(arrays, _TEACHER, np.float32, (train_size, *arrays[_TEACHER].shape[1:]))
            teacher = Teacher.from_file(str(digest), fingerprint, outputs)
        loss = loss_from_json(saved["loss"], teacher)
    if loss.class_weight == "balanced":
        counts = [whole_number("each class count", it) for it in saved["data"]["class_counts"]]
        if model.spec.classes is None or len(model.spec.classes) != len(counts):
            raise ValueError("its class counts do not fit its classes")
    metrics: Any = [it if isinstance(it, str) else {it["function"]: MissingFunction()} for it in saved["metrics"]]
    data: Any = UnloadedData(model.input_shape, model.spec, model.encoder, train_size, fingerprint, counts)
    optimizer = from_json(saved["optimizer"], Optimizer)
    pruning = pruning_from_json(saved["pruning"])
    frozen = saved["frozen"]
    seed = saved["seed"]
    remembered = target_from_json(saved), frozenset(map(str, saved.get("bits", ())))
    return checked_setup(Setup(model.model, data, steps, optimizer, pruning, seed, loss, metrics, frozen, *remembered))


def differences(first: Setup, second: Setup) -> list[str]:
    """The names of the arguments in which two experiments differ, apart from their pruning."""
    saved, arrays = _setup_to_json(first)
    other, other_arrays = _setup_to_json(second)
    names = [name for name in _ARGUMENTS if json.dumps(saved[name]) != json.dumps(other[name])]
    has_same_layers = all(json.dumps(saved.get(key)) == json.dumps(other.get(key)) for key in _LAYER_KEYS)
    has_same_start = arrays.keys() == other_arrays.keys() and all(
        np.array_equal(array, other_arrays[name]) for name, array in arrays.items()
    )
    return names if has_same_layers and has_same_start else ["model", *names]


def setup_key(setup: Setup) -> str | None:
    """A digest of everything that decides a run's result; None with a user's criterion, whose code could change."""
    if setup.pruning is not None and not isinstance(setup.pruning.criterion, str):
        return None
    return experiment_digest(*_setup_to_json(setup))
