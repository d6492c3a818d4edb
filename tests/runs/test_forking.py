"""A child that is forked while another thread is at work can go on. Each case has a process of its own."""

import sys

import pytest

from tests.training import cases

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")

PREAMBLE = """
import os, signal, threading, time, traceback
import numpy as np
from workbench import nn

inside, forked = threading.Event(), threading.Event()

def hold(owner, name):
    '''Make the next call of that method stay where it is, with whatever locks it holds, until after the fork.'''
    original = getattr(owner, name)
    def held(*arguments, **options):
        setattr(owner, name, original)
        inside.set()
        forked.wait(2)
        return original(*arguments, **options)
    setattr(owner, name, held)

def beside(work):
    threading.Thread(target=work, daemon=True).start()

def in_child(work):
    assert inside.wait(300)
    if os.fork() == 0:
        signal.alarm(200)
        try:
            print(work(), flush=True)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    forked.set()
    assert os.wait()[1] == 0, "the child hung"
"""

CASES = {
    "predicting": """
from workbench._kernels.runtime.program import Program
network, x = cases.plain_model().build((8, 2)), cases.signals().train[0]
expected = network.predict(x)
hold(Program, "run")
beside(lambda: network.predict(x))
in_child(lambda: np.array_equal(network.predict(x), expected))
""",
    "pooling": """
from workbench._kernels.runtime.program import Program
x = np.ones((2, 4, 1))
nn.AvgPool(2).forward(x)
hold(Program, "run")
beside(lambda: nn.AvgPool(2).forward(x))
in_child(lambda: nn.AvgPool(2).forward(3 * x).min() == 3)
""",
    "loading a kernel": """
from workbench._kernels.runtime.cache import KernelCache
hold(KernelCache, "load_overload")
beside(lambda: nn.MaxPool(2).forward(np.ones((2, 4, 1))))
in_child(lambda: nn.AvgPool(2).forward(np.ones((2, 4, 1))).min() == 1)
""",
    "starting to train": """
from workbench._engines.native.session import NativeSession
expected = cases.result(cases.experiment().run(progress=False))
hold(NativeSession, "_pack")
cases.experiment().run(progress=False, background=True)
in_child(lambda: cases.result(cases.experiment().run(progress=False)) == expected)
""",
    "training": """
from workbench._engines.native.session import NativeSession
expected = cases.result(cases.experiment().run(progress=False))
hold(NativeSession, "evaluate")
run = cases.experiment().run(progress=False, background=True)
in_child(lambda: run.wait().status == "stopped" and cases.result(run.resume(progress=False)) == expected)
assert cases.result(run.wait()) == expected
""",
    "sweeping": """
from workbench._engines.native.session import NativeSession
hold(NativeSession, "evaluate")
sweep = wb.sweep(cases.experiment(), {"dense": None}, seeds=1, progress=False, background=True)
in_child(lambda: "stopped" in repr(sweep.wait()))
assert len(sweep.wait().runs) == 1
""",
    "tuning": """
from workbench._engines.native.session import NativeSession
tuner = wb.Tuner(cases.experiment())
hold(NativeSession, "evaluate")
tuner.train()
in_child(lambda: tuner.wait() or "wb.Cubic" in tuner.code())
tuner.close()
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_fork_while_another_thread_is(name):
    assert cases.output_of(PREAMBLE + CASES[name]) == "True\n"
