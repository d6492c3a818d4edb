"""Saving and loading a run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._checks import real_number, whole_number
from workbench._engines.protocol import State
from workbench._files import container
from workbench._files.arrays import live_values, params_from_arrays, params_to_arrays, take_values
from workbench._files.atomic import PathLike, write_atomically
from workbench._files.container import Arrays, take
from workbench._files.network import Description
from workbench._graph.graph import Graph
from workbench._graph.store import GRADIENT_OF, Buffer, Params
from workbench._pruning.select_channels import CHANNEL_RULE
from workbench._training.experiment_setup import Setup
from workbench._training.log import Log
from workbench._training.optimizers import update_rule
from workbench._training.record import DivergedError, RunRecord
from workbench._training.setup_json import description_of, setup_from_json, setup_to_json
from workbench._training.snapshots import Snapshot

_LOG_ARRAYS = ("trace_sums", "trace_alive", "scores", "alive")


def _trained(graph: Graph, params: Params) -> Iterator[tuple[str, str, Buffer, NDArray[np.bool_] | None]]:
    """For each buffer that may have moments: their name in a file, the layer, the buffer and its mask."""
    for node in graph.nodes:
        for key in GRADIENT_OF:
            if key in node.parameter_shapes:
                mask = params[node.name].get(Buffer.MASK) if key == Buffer.WEIGHTS else None
                yield f"moments/{node.name}/{key.name.lower()}", node.name, key, mask


def write_run(record: RunRecord, path: PathLike) -> None:
    graph, snapshot, error = record.setup.graph, record.latest, record.task.error
    state, log = snapshot.state, snapshot.log
    experiment, arrays = setup_to_json(record.setup)
    if record.other_channel_rule is not None:
        experiment["pruning"]["channel_rule"] = record.other_channel_rule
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
    write_atomically(path, container.serialized("run", contents, arrays, version=description_of(record.setup).version))


def read_run(path: PathLike) -> RunRecord:
    contents, arrays = container.read(path, "run")
    with container.blaming_file(path):
        description = Description.from_json(contents["experiment"])
        # The arrays first: a setup allocates whatever its model describes, whether or not the file holds it.
        params = params_from_arrays(description.graph, arrays, "params")
        setup = setup_from_json(contents["experiment"], arrays, description)
        record = RunRecord(
            setup,
            Snapshot(_read_state(setup, params, arrays), _read_log(setup, contents, arrays)),
            whole_number("reused_steps", contents["reused_steps"]),
            [str(message) for message in contents["warnings"]],
            dict(contents["notes"]),
        )
        if setup.pruning is not None and setup.pruning.pattern == "channel":
            rule = whole_number("channel_rule", contents["experiment"]["pruning"].get("channel_rule", 1))
            has_cut = record.complete or record.log.step > setup.pruning.schedule.start_step
            record.other_channel_rule = rule if has_cut and rule != CHANNEL_RULE else None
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
