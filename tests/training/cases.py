"""Small experiments, and what it means for two runs to be the same."""

import hashlib
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import numpy as np

import workbench as wb
from workbench import nn, optim

ROOT = Path(__file__).parents[2]
TIMES = ["seconds", "samples_per_second"]
CUBIC = wb.Cubic(15, 35, 0.8, frequency=4)


def scrambled(count, salt=0):
    """Values in [-1, 1) from integer arithmetic, so that no release of NumPy can change them."""
    index = np.arange(count, dtype=np.int64) + 7919 * salt
    return (((index * index * 31 + index * 17) % 1009) / 512 - 1).astype(np.float32)


def signals(salt=0):
    x = scrambled(400 * 16, salt).reshape(400, 8, 2)
    y = np.array(["low", "mid", "high"])[np.digitize(x[:, 0, 0] + x[:, 3, 1], [-0.4, 0.4])]
    return wb.Dataset(x[:320], y[:320], validation=(x[320:], y[320:]))


def plain_model():
    return nn.Sequential([nn.Flatten(), nn.Dense(24), nn.ReLU(), nn.Dense(3)])


def stateful_model():
    # A bias before the norm has a gradient of rounding noise, which Adam scales up differently on each processor.
    features = [nn.Conv(6, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2), nn.Flatten()]
    return nn.Sequential([*features, nn.Dense(20), nn.ReLU(), nn.Dropout(0.2), nn.Dense(3)])


def experiment(model=None, **changes):
    """Four superbatches of 12 steps. A batch is two tiles, and passes do not line up with superbatches."""
    settings = {
        "steps": wb.Steps(4, batch_size=70, batches_per_superbatch=12),
        "optimizer": optim.AdamW(optim.Cosine(0.02, warmup_steps=3)),
        "pruning": wb.Pruning(CUBIC),
    }
    return wb.Experiment(model or plain_model(), signals(), **settings | changes)


def endless(**changes):
    return experiment(steps=wb.Steps(1000, batch_size=70, batches_per_superbatch=10**6), **changes)


def noisy_saliency(layer):
    return np.abs(layer.weights * layer.gradients) + layer.rng.random(layer.weights.shape) * np.abs(layer.inputs).mean()


def parameters(network):
    keys = (wb.Buffer.WEIGHTS, wb.Buffer.BIAS, wb.Buffer.MASK, wb.Buffer.RUNNING_MEAN, wb.Buffer.RUNNING_VAR)
    return {(name, key.name): store[key] for name, store in network.params.items() for key in keys if key in store}


def bits(network):
    return {key: hashlib.sha256(array.tobytes()).hexdigest() for key, array in parameters(network).items()}


def result(run):
    """All that must repeat exactly: everything but the times."""
    tables = {"history": run.history.drop(columns=TIMES), "trace": run.trace, "layers": run.layer_history}
    text = {name: table.to_csv() for name, table in tables.items()}
    return {"status": run.status, "step": run.step, **text, **bits(run.network)}


def python(script, *arguments, **options):
    preamble = "import sys, workbench as wb\nfrom tests.training import cases\n"
    command = [sys.executable, "-c", preamble + script, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def output_of(script, *arguments, **options):
    with python(script, *arguments, **options) as process:
        try:
            output, errors = process.communicate(timeout=600)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output


def main_thread_is_in(function):
    top = sys._current_frames()[threading.main_thread().ident]
    return any(frame.f_code is function.__code__ for frame, _ in traceback.walk_stack(top))
