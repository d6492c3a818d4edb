"""How quickly the Tuner answers on LeNet-300-100: in the kernel alone, and through JupyterLab in Chromium."""

import gc
import importlib.util
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import psutil

import workbench as wb
from benchmarks.report import figure, remark
from tests.browser.example import EXAMPLE
from tests.browser.lab import find_chromium, jupyter_lab
from workbench._views.tuner.model.run_list import MAX_UNPINNED

# Resolves to the milliseconds from the next `event` to the first frame painted after `selector`'s markup has changed
# and its text matches `pattern`. Looking in every frame would keep the browser drawing, on the cores that train.
STOPWATCH = """([event, selector, pattern]) => {
    window.lap = new Promise(resolve => window.addEventListener(event, ({timeStamp}) => {
        const element = document.querySelector(selector), before = element.innerHTML;
        const watcher = new MutationObserver(() => {
            if (element.innerHTML == before || !new RegExp(pattern).test(element.textContent)) return;
            watcher.disconnect();
            requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - timeStamp)));
        });
        watcher.observe(element, {subtree: true, childList: true, attributes: true, characterData: true});
    }, {once: true, capture: true}));
}"""


def setup_code(quick: bool) -> str:
    shorter = "experiment = experiment.replace(steps=wb.Steps(2, batch_size=16, batches_per_superbatch=320))\n"
    return EXAMPLE + (shorter if quick else "")


def seconds_to_answer(tuner, act) -> float:
    """From `act()` until a new run has finished and the panel shows it."""
    state, old, answered = tuner._state, list(tuner._state.runs.entries), threading.Event()
    draw = state.listener

    def listen():
        draw()
        chosen = state.runs.chosen
        if chosen is not None and chosen not in old and chosen.result is not None:
            answered.set()

    state.listener = listen
    start = time.perf_counter()
    act()
    if not answered.wait(600):
        raise RuntimeError(f"the Tuner gave no answer: {state.notes}")
    seconds = time.perf_counter() - start
    tuner.wait()
    state.listener = draw
    return seconds


def live_view_overhead(tuner, rounds: int) -> float:
    """The percentage by which a whole run in the Tuner, with nothing to branch from, is slower than a silent one."""
    ratios = []
    for _ in range(rounds):
        for entry in tuner._state.runs.entries:
            tuner._state.remove(entry)
        time.sleep(0.5)  # The browser is to be at rest during the silent run.
        start = time.perf_counter()
        tuner.experiment.run(progress=False)
        silent = time.perf_counter() - start
        ratios.append(seconds_to_answer(tuner, tuner.train) / silent)
    return 100 * (median(ratios) - 1)


def set_sparsity(tuner, sparsity: float) -> None:
    tuner.controls["final_sparsity"].value = sparsity


def in_the_kernel(experiment, rounds: int) -> None:
    tuner = wb.Tuner(experiment)
    tuner.controls["train_on_change"].value = False
    seconds_to_answer(tuner, tuner.train)
    figure("kernel: training slowed by the live view", live_view_overhead(tuner, rounds), "%", at_most=25)

    moves = []
    for index in range(5 * rounds):
        start = time.perf_counter()
        set_sparsity(tuner, 0.9 + index / 1000)
        moves.append(1000 * (time.perf_counter() - start))
    figure("kernel: slider to planned curve", median(moves), "ms", at_most=50, note=f"slowest {max(moves):.0f} ms")

    tuner.controls["train_on_change"].value = True
    answers = [seconds_to_answer(tuner, lambda i=i: set_sparsity(tuner, 0.951 + i / 1000)) for i in range(rounds)]
    figure("kernel: letting go to finished run", median(answers), "s", at_most=1, note=f"slowest {max(answers):.2f} s")
    tuner.close()

    tuner, stops = wb.Tuner(experiment.replace(steps=wb.Steps(1000))), []
    for index in range(rounds):
        tuner.train()
        time.sleep(0.3 + index / 70)
        start = time.perf_counter()
        tuner._panel.buttons["stop"].click()
        tuner.wait()
        stops.append(time.perf_counter() - start)
    figure("kernel: Stop to stopped run", median(stops), "s", at_most=0.2, note=f"slowest {max(stops):.2f} s")
    tuner.close()


def memory(experiment, runs: int) -> None:
    tuner, megabytes = wb.Tuner(experiment), []
    tuner.controls["train_on_change"].value = False
    for index in range(runs):
        tuner.controls["start_step"].value = 50 + index
        tuner.train()
        tuner.wait()
        gc.collect()
        megabytes.append(psutil.Process().memory_info().rss / 1e6)
    tuner.close()
    # Medians, because the allocator hands memory back in bursts.
    span = max(1, runs // 10)
    half, end = median(megabytes[runs // 2 - span : runs // 2]), median(megabytes[-span:])
    note = f"{half:.0f} MB after {runs // 2} runs, {end:.0f} MB after {runs}; a run's weights are 1.1 MB"
    target = 0.1 if runs // 2 > MAX_UNPINNED else None  # Until the table is full, it is meant to grow.
    growth = (end - half) / (runs - runs // 2)
    figure("memory gained a run, in the second half", growth, "MB", at_most=target, note=note)


def in_the_browser(quick: bool, rounds: int) -> None:
    root = str(Path(__file__).parent.parent)
    imports = f"import sys\nsys.path.insert(0, {root!r})\nfrom benchmarks.tuner import live_view_overhead\n"
    with tempfile.TemporaryDirectory() as folder, jupyter_lab(Path(folder)) as lab:
        start = "tuner = wb.Tuner(experiment)\ntuner.train()\ntuner.wait()\ntuner"
        notebook = lab.open([imports + setup_code(quick), start])
        notebook.run_all()
        page = notebook.page
        page.wait_for_selector(".wb-schedule .dot")
        page.locator(".wb-board").scroll_into_view_if_needed()

        def timed(act, event, selector, pattern=""):
            page.wait_for_timeout(500)
            page.evaluate(STOPWATCH, [event, selector, pattern])
            act()
            return page.evaluate("window.lap")

        def nudge():
            page.locator(".wb-sparsity .noUi-handle").press("ArrowRight")

        overhead = notebook.evaluate(f"live_view_overhead(tuner, {rounds})")
        figure("browser: training slowed by the live view", overhead, "%", at_most=25, note="on the same cores")
        answers = [
            timed(nudge, "keydown", ".wb-runs", rf"to {95.1 + i / 10:g}%[^%]*%[^%]*%[^%]* pt") for i in range(rounds)
        ]
        figure(
            "browser: letting go to finished run",
            median(answers) / 1000,
            "s",
            at_most=1,
            note=f"slowest {max(answers):.0f} ms",
        )
        page.get_by_label("train on change").uncheck()
        moves = [timed(nudge, "keydown", ".wb-schedule .svg-figure") for _ in range(rounds)]
        figure("browser: slider to planned curve", median(moves), "ms", note=f"slowest {max(moves):.0f} ms")
        notebook.close()

        notebook = lab.open([EXAMPLE + "tuner = wb.Tuner(experiment.replace(steps=wb.Steps(10_000)))\ntuner"])
        notebook.run_all()
        page, stops = notebook.page, []
        for _ in range(rounds):
            page.get_by_role("button", name="Train").first.click()
            page.get_by_text("(training)").wait_for()
            stops.append(timed(page.get_by_role("button", name="Stop").click, "click", ".wb-runs", "stopped at"))
        figure("browser: Stop to stopped run", median(stops) / 1000, "s", note=f"slowest {max(stops):.0f} ms")
        notebook.close()


def run(quick: bool) -> None:
    names: dict = {}
    exec(setup_code(quick), names)
    rounds = 1 if quick else 7
    in_the_kernel(names["experiment"], rounds)
    memory(names["experiment"], 2 if quick else 200)
    if find_chromium() and all(map(importlib.util.find_spec, ("playwright", "jupyterlab", "nbformat"))):
        in_the_browser(quick, rounds)
    else:
        remark('The browser\'s figures need chromium on PATH, and pip install ".[lab,test]".')
