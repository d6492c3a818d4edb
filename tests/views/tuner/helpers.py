import functools
import html
import re
import threading
import time

import numpy as np

import workbench as wb
from workbench import nn, optim
from workbench._runs.experiment import record_of

PATIENCE_SECONDS = 300  # Enough to compile the kernels on a busy machine.


@functools.cache
def blobs():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=400)
    return wb.Dataset((rng.normal(size=(3, 12))[labels] + rng.normal(size=(400, 12))).astype(np.float32), labels)


def small_experiment(**changes):
    """Five superbatches of 20 steps, on 12 * 16 + 16 * 3 = 240 weights."""
    return wb.Experiment(
        nn.Sequential([nn.Dense(16), nn.ReLU(), nn.Dense(3)]),
        blobs(),
        steps=wb.Steps(5, batch_size=16),
        optimizer=optim.AdamW(1e-2),
        pruning=wb.Pruning(wb.Cubic(30, 70, 0.8, frequency=5)),
    ).replace(**changes)


def set_controls(tuner, **values):
    for name, value in values.items():
        tuner.controls[name].value = value


def set_device(tuner, **values):
    """Pick the core or the bits, or type the clock rate or a limit."""
    device = tuner._panel.device
    for name, value in values.items():
        {"core": device.core, "mhz": device.clock, "bits": device.bits, **device.limits}[name].value = value


def captions(tuner):
    return [text for mark in tuner._panel.trade_off.captions.values() for text in mark.text.tolist()]


def train(tuner, **values):
    """Set some controls, train, and give the chosen run's entry."""
    set_controls(tuner, **values)
    tuner.train()
    tuner.wait()
    return tuner._state.runs.chosen


def press(tuner, name):
    """Click a button once, long after any earlier click, and wait for its work."""
    tuner._panel._last_click = (None, 0)
    tuner._panel.buttons[name].click()
    tuner.wait()


def row(tuner, label):
    return next(row for entry, row in tuner._panel.table.rows.items() if entry.label == label)


def lines_of_table(tuner):
    return [line for part in tuner._panel.table.widget.children for line in part.children][1:]


def labels_in_table(tuner):
    return [line.children[1].value for line in lines_of_table(tuner)]


def text(widget):
    """What a reader sees of an HTML widget."""
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", widget.value)).split())


def drag(tuner, handle, *, x=0, y=0, event="drag_end"):
    """Deliver what the browser sends when a handle is dragged."""
    tuner._panel.handles.by_name[handle]._handle_custom_msgs(None, {"event": event, "point": {"x": x, "y": y}})


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_same_bits(run, expected):
    assert run.step == expected.step
    stores = run.network.params
    for name, store in expected.network.params.items():
        for key in (wb.Buffer.WEIGHTS, wb.Buffer.BIAS, wb.Buffer.MASK):
            if key in store:
                np.testing.assert_array_equal(stores[name][key], store[key])


class Gate:
    """A magnitude criterion that holds training at step 50 until it is opened."""

    def __init__(self):
        self._reached, self._open = threading.Event(), threading.Event()

    def __call__(self, layer):
        if layer.step == 50:
            self._reached.set()
            assert self._open.wait(PATIENCE_SECONDS)
        return np.abs(layer.weights)

    def experiment(self):
        return small_experiment(pruning=wb.Pruning(wb.Cubic(30, 70, 0.8, frequency=5), criterion=self))

    def wait_until_reached(self):
        assert self._reached.wait(PATIENCE_SECONDS)

    def open(self):
        self._open.set()

    def close(self):
        self._open.clear()
        self._reached.clear()

    def open_once_stopping(self, run):
        until(lambda: record_of(run).task.stopping)
        self.open()
