"""Saving and loading a run."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._checks import real_number, whole_number
from workbench._data.dataset import Dataset
from workbench._engines.protocol import State
from workbench._files import container
from workbench._files.arrays import live_values, params_from_arrays, params_to_arrays, take_values
from workbench._files.atomic import PathLike, write_atomically
from workbench._files.container import Arrays, take
from workbench._files.network import description_from_json
from workbench._graph.graph import Graph
from workbench._graph.store import GRADIENT_OF, Buffer, Params
from workbench._pruning.serial import CHANNEL_RULE
from workbench._training.errors import DivergedError
from workbench._training.experiment import Experiment
from workbench._training.log import Log
from workbench._training.run import Run
from workbench._training.serial import experiment_from_json, experiment_to_json, reunited
from workbench._training.snapshots import Snapshot

_LOG_ARRAYS = ("trace_sums", "trace_alive", "scores", "alive")


def _trained(graph: Graph, params: Params) -> Iterator[tuple[str, str, Buffer, NDArray[np.bool_] | None]]:
    """For each buffer that may have moments: their name in a file, the layer, the buffer and its mask."""
    for node in graph.nodes:
        for key in GRADIENT_OF:
            if key in node.parameter_shapes:
                mask = params[node.name].get(Buffer.MASK) if key == Buffer.WEIGHTS else None
                yield f"moments/{node.name}/{key.name.lower()}", node.name, key, mask


def save_run(run: Run, path: PathLike) -> None:
    graph, snapshot, error = run.experiment._graph, run._latest, run._error
    state, log = snapshot.state, snapshot.log
    experiment, arrays = experiment_to_json(run.experiment)
    if run._other_channel_rule is not None:
        experiment["pruning"]["channel_rule"] = run._other_channel_rule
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
        "reused_steps": run.reused_steps,
        "error": None if error is None else {"type": type(error).__name__, "message": str(error)},
        "warnings": list(run._warnings),
        "notes": run._notes,
    }
    write_atomically(path, container.serialized("run", contents, arrays))


def load_run(path: PathLike, data: Dataset | None = None, *, criterion: Callable[..., Any] | None = None) -> Run:
    """Open a file written by `Run.save` or `checkpoint=`, by this release or an earlier one. No code in it is run.

    Without `data` the run can be read, plotted and evaluated, but not trained. A user's criterion is not stored, so
    training needs it again as `criterion`. Raises ValueError, saying which, if the file is truncated, corrupted,
    another program's or from a newer release, or if `data` is not what the run was trained on.
    """
    contents, arrays = container.read(path, "run")
    with container.blaming_file(path):
        graph, classes, encoder = description_from_json(contents["experiment"])
        # The arrays first: an experiment allocates whatever its model describes, whether or not the file holds it.
        params = params_from_arrays(graph, arrays, "params")
        experiment = experiment_from_json(contents["experiment"], arrays, graph, classes, encoder)
        snapshot = Snapshot(_read_state(experiment, params, arrays), _read_log(experiment, contents, arrays))
        run = Run(experiment, snapshot)
        run._other_channel_rule = _other_channel_rule(run, contents["experiment"]["pruning"])
        run._reused_steps = whole_number("reused_steps", contents["reused_steps"])
        run._warnings = [str(message) for message in contents["warnings"]]
        run._notes = dict(contents["notes"])
        if (error := contents["error"]) is not None:
            _restore_error(run, str(error["type"]), str(error["message"]))
    run._experiment = reunited(experiment, data, criterion)
    return run


def _other_channel_rule(run: Run, saved: Any) -> int | None:
    pruning = run.experiment.pruning
    if pruning is None or pruning.pattern != "channel":
        return None
    rule = whole_number("channel_rule", saved.get("channel_rule", 1))
    has_cut = run._complete or run.step > pruning.schedule.start_step
    return rule if has_cut and rule != CHANNEL_RULE else None


def _restore_error(run: Run, kind: str, message: str) -> None:
    if kind == DivergedError.__name__:
        run._error = diverged = DivergedError(message)
        diverged.run = run
    else:
        run._error = RuntimeError(message if kind == RuntimeError.__name__ else f"{kind}: {message}")


def _read_state(experiment: Experiment, params: Params, arrays: Arrays) -> State:
    state = State(params)
    count = experiment.optimizer._rule().moments
    for name, layer, key, mask in _trained(experiment._graph, state.params):
        if name in arrays:
            state.moments[layer, key] = take_values(arrays, name, (count, *state.params[layer][key].shape), mask)
    return state


def _read_log(experiment: Experiment, saved: Any, arrays: Arrays) -> Log:
    step, done = whole_number("step", saved["step"]), whole_number("superbatches", saved["superbatches"])
    if not done * experiment._batches <= step <= min((done + 1) * experiment._batches, experiment.total_steps):
        raise ValueError(f"step {step} after {done} superbatches does not fit {experiment.steps!r}")
    width, sizes = whole_number("trace_width", saved["trace_width"], minimum=1), experiment._layer_sizes
    if width > experiment.total_steps:
        raise ValueError(f"trace_width ({width}) must be at most total_steps ({experiment.total_steps})")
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
