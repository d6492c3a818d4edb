"""The background process that compiles kernels while JupyterLab is open."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.training import cases

pytestmark = pytest.mark.slow

LOADED = """
import json, sys
from workbench import _warm_up
from workbench._kernels.runtime.jit import Kernel

loaded, load = [], Kernel._compile
Kernel._compile = lambda kernel: loaded.append(kernel._function.__name__) or load(kernel)

def loads(code):
    loaded.clear()
    exec(code, globals())
    return list(loaded)

print(json.dumps([loads(code) for code in sys.argv[1:]]))
"""

USERS_MODELS = """
data = wb.datasets.fashion_mnist()
pooled = [nn.Conv(16, 3), nn.ReLU(), nn.MaxPool(2), nn.Conv(32, 3), nn.ReLU(), nn.MaxPool(2)]
separable = [nn.Conv(8, 5, stride=2), nn.BatchNorm(), nn.ReLU(), nn.Conv(8, 3, groups=8), nn.BatchNorm(), nn.ReLU()]
for layers in (pooled, separable):
    model = nn.Sequential([*layers, nn.Flatten(), nn.Dense(10)])
    run = wb.Experiment(model, data, steps=wb.Steps(1, batches_per_superbatch=3)).run(progress=False)
    run.network.quantize(data.train[0][:200])
"""


def test_it_leaves_nothing_to_compile_for_the_first_notebook_and_then_for_usual_models(tmp_path):
    cells = json.loads((cases.ROOT / "notebooks" / "01-tune-a-schedule.ipynb").read_text(encoding="utf-8"))["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    tuner = next(index for index, source in enumerate(code) if "wb.Tuner(" in source)
    notebook = "\n".join([f"import os; os.chdir({str(tmp_path)!r})", *code[: tuner + 1], "tuner.wait()"])
    stages = "_warm_up.first_notebook()", notebook, "_warm_up.other_models()", USERS_MODELS
    first, for_notebook, others, for_models = json.loads(cases.output_of(LOADED, *stages).splitlines()[-1])
    assert first
    assert others
    assert for_notebook == []
    # A pool has a kernel for each number of channels.
    assert [name for name in for_models if not name.startswith("pool_")] == []


def test_it_is_silent_and_ends_even_if_the_server_is_killed(tmp_path):
    script = """
import sys
from workbench._warm_up import warming_up
with warming_up() as process:
    print(process.pid, flush=True)
    sys.stdin.read()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, text=True, **pipes) as server:
        warm_up = psutil.Process(int(server.stdout.readline()))
        server.kill()
        assert server.communicate() == ("", "")
    while is_alive(warm_up):
        psutil.wait_procs([warm_up], timeout=0.1)
    assert len(list(tmp_path.rglob("*.nbc"))) < 3  # Left alone, it would have compiled dozens.


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_two_processes_may_compile_the_same_kernel_at_once(tmp_path):
    script = """
from workbench import nn
from workbench._kernels.runtime import jit
print(flush=True)
input()
with jit.on_compile(lambda: print("compiled")):
    print(nn.AvgPool(2).forward([[[1], [4]]]).item())
"""
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "text": True}
    command = [sys.executable, "-c", script]
    both = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) for _ in range(2)]
    for process in both:
        process.stdout.readline()
    for process in both:
        print(file=process.stdin, flush=True)
    assert [process.communicate()[0].split()[-1] for process in both] == ["2.5", "2.5"]
    assert subprocess.check_output(command, input="\n", **options).split() == ["2.5"]
