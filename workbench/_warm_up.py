"""Fills the caches of a fresh install in a background process, while the user reads the first notebook.

The process uses the package as the notebooks do, on tiny runs. That compiles the kernels, and it also leaves Python's
bytecode and Matplotlib's list of fonts on disk. A notebook may compile the same kernel at the same time, because each
file of the cache is written under another name and then renamed.
"""

import io
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import workbench as wb
from workbench import nn, optim

_LOWEST_PRIORITY = getattr(psutil, "IDLE_PRIORITY_CLASS", 19)  # Only Windows has that constant.


@contextmanager
def warming_up() -> Iterator[subprocess.Popen[bytes]]:
    """Run the warm-up silently and on spare CPU time, until it is done or the block ends."""
    command = [sys.executable, "-P", "-m", __name__]  # With -P, no file in the user's folder is taken for a library.
    silent = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True
    ) as process:
        try:
            with suppress(psutil.Error):
                psutil.Process(process.pid).nice(_LOWEST_PRIORITY)
            # Linux shares the cores between sessions first, and each notebook's kernel is a session of its own.
            with suppress(OSError):
                Path(f"/proc/{process.pid}/autogroup").write_text("19", encoding="ascii")
            yield process
        finally:
            process.kill()


def first_notebook() -> None:
    """Do what the first notebook does, with its model and its sparsity, since those decide which kernels run."""
    model = nn.Sequential([nn.Flatten(), nn.Dense(300), nn.ReLU(), nn.Dense(100), nn.ReLU(), nn.Dense(10)])
    experiment = wb.Experiment(
        model,
        wb.datasets.fashion_mnist(),
        steps=wb.Steps(1, batch_size=128, batches_per_superbatch=24),
        optimizer=optim.AdamW(optim.Cosine(3e-3)),
        pruning=wb.Pruning(wb.Cubic(2, 22, 0.95, frequency=2)),
    )
    tuner = wb.Tuner(experiment)
    tuner.train()
    tuner.wait()
    tuner.close()
    wb.plot_runs(tuner.runs).savefig(io.BytesIO(), format="png")


def other_models() -> None:
    """Train, quantize and run small models that have the other kinds of layers and losses, the usual ones first."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(256, 12, 12, 1), dtype=np.uint8)
    rows = rng.normal(size=(256, 8)).astype(np.float32)
    classes = np.arange(256) % 3
    pooled = [nn.Conv(16, 3), nn.ReLU(), nn.MaxPool(2), nn.Conv(32, 3, padding=1), nn.ReLU(), nn.MaxPool(2)]
    _use([*pooled, nn.Flatten(), nn.Dense(16), nn.ReLU(), nn.Dropout(0.1), nn.Dense(3)], images, classes)
    block = nn.Residual([nn.Conv(8, 3, padding=1, groups=8), nn.BatchNorm(), nn.Hardswish(), nn.Conv(8, 1)])
    gate = nn.Gate([nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(8), nn.Sigmoid()])
    normed = [nn.Conv(8, 3), nn.BatchNorm(), nn.ReLU(), block, nn.MaxPool(2), gate, nn.AvgPool(2)]
    _use([*normed, nn.Flatten(), nn.Dense(3)], images, classes)
    separable = [nn.Conv(64, 5), nn.BatchNorm(), nn.ReLU(), nn.Conv(64, 1), nn.ReLU(), nn.Conv(16, 3)]
    _use([*separable, nn.Flatten(), nn.Dense(3)], images, classes)
    teacher = _use([nn.Dense(8), nn.PReLU(), nn.Dense(3)], rows, classes)
    _use([nn.Dense(3)], rows, classes, loss=wb.Loss(teacher=teacher))
    _use([nn.Dense(1)], rows, classes > 0)
    _use([nn.Dense(1)], rows, rows[:, 0])


def _use(layers: list[nn.Layer], x: Any, y: Any, **options: Any) -> wb.Network:
    experiment = wb.Experiment(
        nn.Sequential(layers),
        wb.Dataset(x, y),
        steps=wb.Steps(1, batch_size=128, batches_per_superbatch=4),
        pruning=wb.Pruning(wb.OneShot(2, 0.9), allocation="uniform"),
        **options,
    )
    network = experiment.run(progress=False).network
    network.quantize(x).predict(x)
    network.predictor()(x[:1])
    return network


def _end_with_parent() -> None:
    """Wait until the parent's end of the pipe closes, as it does even if the parent is killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    first_notebook()
    other_models()
