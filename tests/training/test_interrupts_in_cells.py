"""Interrupt in a real kernel."""

import nbclient
import nbformat

SETUP = """
import signal, warnings
import workbench as wb
warnings.simplefilter("ignore")
data = wb.Dataset([[0.0], [1.0]] * 20, [0, 1] * 20)
pruning = wb.Pruning(wb.OneShot(1, 0.5))
short = wb.Experiment(wb.nn.Sequential([wb.nn.Dense(2)]), data, steps=wb.Steps(9, batch_size=8), pruning=pruning)
endless = short.replace(steps=wb.Steps(10**6, batch_size=8, batches_per_superbatch=10**6))
tuner = wb.Tuner(endless)

def interrupt(report=None):
    signal.raise_signal(signal.SIGINT)

def wait_and_interrupt():
    task = tuner._state.queue._task
    def once():
        del task.join
        interrupt()
    task.join = once
    tuner.wait()
"""
INTERRUPTED = [
    "run = short.run(progress=interrupt); print(run.status)",
    "print(wb.sweep(short, {'a': None}, seeds=9, progress=lambda r: r.runs_done == 1 and interrupt())._study.status)",
    "tuner.train(); wait_and_interrupt(); print('stopped')",
]
STARTS = [
    "short.run(progress=False)",
    "run.resume(progress=False)",
    "run.branch(None, progress=False, background=True)",
    "wb.sweep(short, {'a': None}, progress=False)",
    "tuner.train()",
]


def test_an_interrupted_cell_keeps_its_result_and_starts_nothing_more():
    pairs = [*((INTERRUPTED[0], start) for start in STARTS), *((first, STARTS[0]) for first in INTERRUPTED[1:])]
    cells = [SETUP, *(f"{first}\n{start}\nprint('went on')" for first, start in pairs)]
    cells.append("print(run.resume(progress=False).status)")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, timeout=300, allow_errors=True)
    setup, *interrupted, later = (cell.outputs for cell in notebook.cells)
    assert setup == []
    for outputs in interrupted:
        assert "".join(output.get("text", "") for output in outputs) == "stopped\n"
        assert outputs[-1].ename == "KeyboardInterrupt"
        assert "starts no more training" in outputs[-1].evalue
    assert later[0].text == "finished\n"
