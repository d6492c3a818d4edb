"""A run as a file, and the key that tells one experiment from another: a digest of what the file holds of it."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench._checks import real_number, whole_number
from workbench._data.dataset import Dataset, UnloadedData, fingerprint_of
from workbench._data.targets import CLASSIFICATION, REGRESSION, classes_to_json
from workbench._disk import PathLike, write_atomically
from workbench._engines.protocol import State
from workbench._files import container
from workbench._files.container import Arrays, take
from workbench._files.network import Description, live_values, params_from_arrays, params_to_arrays, take_values
from workbench._files.values import from_json, pruning_from_json, pruning_to_json, to_json
from workbench._graph.graph import Graph
from workbench._graph.parameters import checked_parameters
from workbench._graph.store import GRADIENT_OF, Buffer, Marks, Params
from workbench._pruning.criteria import MissingCriterion
from workbench._pruning.pruner import PATTERN_RULE
from workbench._pruning.select_channels import CHANNEL_RULE
from workbench._training.experiment_setup import Setup
from workbench._training.log import Log
from workbench._training.network import Network
from workbench._training.optimizers import Optimizer, update_rule
from workbench._training.record import DivergedError, RunRecord, Snapshot
from workbench._training.steps import Steps
from workbench._values import uses_later_fields

_LOG_ARRAYS = ("trace_sums", "trace_alive", "scores", "alive")


def _trained(graph: Graph, params: Params) -> Iterator[tuple[str, str, Buffer, Marks | None]]:
    """For each buffer that may have moments: their name in a file, the layer, the buffer and its mask."""
    for node in graph.nodes:
        for key in GRADIENT_OF:
            if key in node.parameter_shapes:
                mask = params[node.name].get(Buffer.MASK) if key == Buffer.WEIGHTS else None
                yield f"moments/{node.name}/{key.name.lower()}", node.name, key, mask


def write_run(record: RunRecord, path: PathLike) -> None:
    graph, snapshot, error = record.setup.graph, record.latest, record.task.error
    state, log = snapshot.state, snapshot.log
    experiment, arrays = _setup_to_json(record.setup)
    if record.other_rule is not None:
        experiment["pruning"] |= dict.fromkeys(_rules(record.setup), record.other_rule)
    arrays |= params_to_arrays(graph, state.params, "params")
    for name, layer, key, mask in _trained(graph, state.params):
        if (layer, key) in state.moments:
            arrays[name] = live_values(state.moments[layer, key], mask)
    arrays |= {f"log/{name}": getattr(log, name) for name in _LOG_ARRAYS}
    contents = {
        "experiment": experiment,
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
    write_atomically(path, container.serialized("run", contents, arrays, version=_version(record.setup)))


def _version(setup: Setup) -> int:
    is_later = setup.frozen or (setup.pruning is not None and uses_later_fields(setup.pruning))
    return 2 if is_later else _description_of(setup).version


def _rules(setup: Setup) -> dict[str, int]:
    """Where releases have cut such a run in different ways: the number of today's, under its key in a file."""
    if setup.pruner is not None and setup.pruner.reordered:
        return {"pattern_rule": PATTERN_RULE}
    return {"channel_rule": CHANNEL_RULE} if setup.pruning is not None and setup.pruning.pattern == "channel" else {}


def read_run(path: PathLike) -> RunRecord:
    contents, arrays = container.read(path, "run")
    with container.blaming_file(path):
        description = Description.from_json(contents["experiment"])
        # The arrays first: a setup allocates whatever its model describes, whether or not the file holds it.
        params = params_from_arrays(description.graph, arrays, "params")
        setup = _setup_from_json(contents["experiment"], arrays, description)
        record = RunRecord(
            setup,
            Snapshot(_read_state(setup, params, arrays), _read_log(setup, contents, arrays)),
            whole_number("reused_steps", contents["reused_steps"]),
            [str(message) for message in contents["warnings"]],
            dict(contents["notes"]),
        )
        for key, todays in _rules(setup).items():
            assert setup.pruning is not None
            rule = whole_number(key, contents["experiment"]["pruning"].get(key, 1))
            has_cut = record.complete or record.log.step > setup.pruning.schedule.start_step
            record.other_rule = rule if has_cut and rule != todays else None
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
    for name, layer, key, mask in _trained(setup.graph, state.params):
        if name in arrays:
            state.moments[layer, key] = take_values(arrays, name, (count, *state.params[layer][key].shape), mask)
    return state


def _read_log(setup: Setup, saved: Any, arrays: Arrays) -> Log:
    step, done = whole_number("step", saved["step"]), whole_number("superbatches", saved["superbatches"])
    if not done * setup.batches <= step <= min((done + 1) * setup.batches, setup.total_steps):
        raise ValueError(f"step {step} after {done} superbatches does not fit {setup.steps!r}")
    width, sizes = whole_number("trace_width", saved["trace_width"], minimum=1), list(setup.layer_sizes.values())
    if width > setup.total_steps:
        raise ValueError(f"trace_width ({width}) must be at most total_steps ({setup.total_steps})")
    rows = -(-step // width)
    log = Log(
        step,
        width,
        take(arrays, "log/trace_sums", np.float64, (rows,)),
        take(arrays, "log/trace_alive", np.int64, (rows, len(sizes))),
        take(arrays, "log/scores", np.float64, (done, 4)),
        take(arrays, "log/alive", np.int64, (done, len(sizes))),
        real_number("open_loss", saved["open_loss"]),
        real_number("open_seconds", saved["open_seconds"], minimum=0),
    )
    if any(((counts < 0) | (counts > sizes)).any() for counts in (log.trace_alive, log.alive)):
        raise ValueError("its counts of live weights do not fit the layers")
    return log


def _description_of(setup: Setup) -> Description:
    return Description(setup.graph, setup.data.classes, setup.data.encoder)


def _setup_to_json(setup: Setup) -> tuple[dict[str, Any], Arrays]:
    """The arrays are those of the network that it starts from, if any."""
    saved = _description_of(setup).to_json() | {
        "from_network": isinstance(setup.model, Network),
        "data": {"train_size": setup.train_size, "fingerprint": fingerprint_of(setup.data)},
        "steps": to_json(setup.steps),
        "optimizer": to_json(setup.optimizer),
        "pruning": (pruning := pruning_to_json(setup.pruning)) and pruning | _rules(setup),
        "seed": setup.seed,
    }
    if setup.frozen:
        saved["frozen"] = list(setup.frozen)
    if not isinstance(setup.model, Network):
        return saved, {}
    return saved, params_to_arrays(setup.graph, checked_parameters(setup.graph, setup.model.params), "start")


def _setup_from_json(saved: Any, arrays: Arrays, description: Description) -> Setup:
    """Without its data or a user's criterion, which `reunited` adds."""
    (graph, classes, encoder), steps = description, from_json(saved["steps"], Steps)
    train_size = whole_number("train_size", saved["data"]["train_size"], minimum=steps.batch_size)
    data: Any = UnloadedData(graph.input_shape, classes, encoder, train_size, str(saved["data"]["fingerprint"]))
    model: Any = Network(graph, params_from_arrays(graph, arrays, "start")) if saved["from_network"] else graph.source
    optimizer, pruning = from_json(saved["optimizer"], Optimizer), pruning_from_json(saved["pruning"])
    return Setup(model, data, steps, optimizer, pruning, saved["seed"], saved.get("frozen", ())).checked()


def reunited(setup: Setup, data: Dataset | None, criterion: Callable[..., Any] | None) -> Setup:
    if criterion is not None:
        if not callable(criterion):
            raise TypeError(f"criterion ({criterion!r}) must be the function that the run was pruned with")
        if setup.pruning is None or not isinstance(setup.pruning.criterion, MissingCriterion):
            raise ValueError(
                f"criterion ({criterion!r}) must be left out: the run was not pruned with a user's function"
            )
        setup = replace(setup, pruning=setup.pruning.replace(criterion=criterion))
    if data is None:
        return setup
    if not isinstance(data, Dataset):
        raise TypeError(f"data ({data!r:.60}) must be the Dataset that the run was trained on, or None")
    if difference := _difference(setup, replace(setup, data=data)):
        raise ValueError(f"data must be what the run was trained on, but is different: {difference}")
    return replace(setup, data=data)


def _difference(saved: Setup, given: Setup) -> str | None:
    both = saved.data, given.data
    for what, then, now in (
        ("the shape of a sample", *(it.input_shape for it in both)),
        ("the task", *(REGRESSION if it.classes is None else CLASSIFICATION for it in both)),
        ("the list of classes", *(classes_to_json(it.classes) for it in both)),
        ("the number of training samples", saved.train_size, given.train_size),
    ):
        if then != now:
            return f"{what} is {now!r:.80}, and was {then!r:.80}"
    if fingerprint_of(saved.data) != fingerprint_of(given.data):
        return "its values, their order or the validation split have changed"
    return None


def setup_key(setup: Setup) -> str | None:
    """A digest of everything that decides a run's result; None with a user's criterion, whose code could change."""
    if setup.pruning is not None and not isinstance(setup.pruning.criterion, str):
        return None
    # Folders of runs are named by it, so it must not follow the files' version.
    return hashlib.sha256(container.serialized("experiment", *_setup_to_json(setup), version=1)).hexdigest()
