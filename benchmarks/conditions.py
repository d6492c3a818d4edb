"""Less kind conditions: a busy machine, and the first run of a process or of a machine."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.contest import median_time, seeds
from benchmarks.jobs import CNN, MLP, Job, job_data, train
from benchmarks.report import figure
from benchmarks.timing import in_own_process
from workbench._bundled import bundled_folder

# It ends by itself, should the benchmark be killed.
_SPIN = "import time\nend = time.monotonic() + 300\nwhile time.monotonic() < end: pass"
_FIRST_RUN = """
import workbench as wb
from workbench.nn import *
pruning = wb.Pruning(wb.Cubic(100, 600, 0.95, frequency=10))
wb.Experiment({model!r}, wb.datasets.fashion_mnist(), steps=wb.Steps(10), pruning=pruning).run()
"""
_LAB = """
import sys
from workbench._cli import main
sys.stderr = sys.stdout  # Its log stays out of the report.
main(["lab", {folder!r}, "--no-browser", "--port=0"])
"""
_READING_SECONDS = 30
_WATCH_THE_TUNER = """
import time
def when(condition):
    while not any(map(condition, tuner.runs.values())):
        time.sleep(0.01)
    return time.time()
times = [when(lambda run: run.step > 0), when(lambda run: run.status != "running")]
assert tuner.chosen.status == "finished"
"""


@contextlib.contextmanager
def _python(code: str, **env: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | env, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def run_busy(quick: bool) -> None:
    for label, job in (("MLP job", MLP.sized(quick)), ("An eighth of the CNN job", CNN.with_batches(58).sized(quick))):
        alone, beside = [], []
        for seed in seeds(quick):
            alone.append(in_own_process(train, job, job_data(quick), seed, 1))
            with _python(_SPIN):
                beside.append(in_own_process(train, job, job_data(quick), seed))
        note = f"{median_time(beside):.2f} s against {median_time(alone):.2f} s on one thread of the idle machine"
        ratio = median_time(beside) / median_time(alone)
        figure(f"{label} beside one busy process", ratio, "x time", at_most=1.3, note=note)


def run_start(quick: bool) -> None:
    for job, at_most in ((MLP, 15), (CNN, 30))[: 1 if quick else 2]:
        with tempfile.TemporaryDirectory() as cache:
            seconds, told_at = _first_progress(job, cache)
            figure(f"{job.name}, no kernel cache: launch to first progress", seconds, "s", at_most=at_most)
            figure(f"{job.name}, no kernel cache: launch to the compiling message", told_at, "s", at_most=at_most)
            seconds = statistics.median(_first_progress(job, cache)[0] for _ in seeds(quick))
            figure(f"{job.name}, with the cache: launch to first progress", seconds, "s", at_most=2)
    progress, finished = _first_notebook(quick)
    figure("First notebook, 30 s after a first launch: to first progress", progress, "s", at_most=2)
    figure("First notebook, 30 s after a first launch: to a finished run", finished, "s", at_most=2)


def _first_notebook(quick: bool) -> tuple[float, float]:
    """Seconds from running the first notebook's cells until its Tuner has trained a step, and until a run has ended.

    `workbench lab` starts with empty caches of kernels and fonts. The notebook's kernel starts beside it, as it does
    when the browser opens the notebook, and is idle while the user reads. A quick run keeps the caches instead.
    """
    from jupyter_client.manager import run_kernel

    with tempfile.TemporaryDirectory() as folder:
        names = ["JUPYTER_RUNTIME_DIR", "IPYTHONDIR", *(() if quick else ("NUMBA_CACHE_DIR", "MPLCONFIGDIR"))]
        env = {name: str(Path(folder, name)) for name in names}
        launched = time.time()
        with (
            _python(_LAB.format(folder=folder), **env) as server,
            run_kernel(env=os.environ | env, cwd=folder, stderr=subprocess.DEVNULL) as kernel,
        ):
            time.sleep(0 if quick else max(0, launched + _READING_SECONDS - time.time()))
            if server.poll() is not None:
                raise RuntimeError("workbench lab has ended; run it to see why")
            cells = _cells_up_to_the_tuner()
            start = time.time()
            for code in (*cells, _WATCH_THE_TUNER):
                reply = kernel.execute_interactive(
                    code, user_expressions={"times": "times"}, output_hook=lambda _: None, timeout=300
                )["content"]
                if reply["status"] != "ok":
                    raise RuntimeError(f"the first notebook raised {reply['ename']}: {reply['evalue']}")
    progress, finished = json.loads(reply["user_expressions"]["times"]["data"]["text/plain"])
    return progress - start, finished - start


def _cells_up_to_the_tuner() -> list[str]:
    notebook = json.loads(min(bundled_folder("notebooks").glob("*.ipynb")).read_text(encoding="utf-8"))
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    return cells[: 1 + next(index for index, code in enumerate(cells) if "wb.Tuner(" in code)]


def _first_progress(job: Job, cache: str) -> tuple[float, float]:
    """Seconds from starting Python until it prints progress, and until it says that it compiles (if never, inf)."""
    start, told_at = time.perf_counter(), float("inf")
    with _python(_FIRST_RUN.format(model=job.model), NUMBA_CACHE_DIR=cache) as child:
        for line in child.stdout:
            if line.startswith("Compiling"):
                told_at = time.perf_counter() - start
            elif "superbatch" in line:
                return time.perf_counter() - start, told_at
    raise RuntimeError("the run ended without reporting progress")
