"""Interrupt in a real kernel, with the next cell queued as by Run All."""

import pytest
from jupyter_client.manager import start_new_kernel

SETUP = """
import signal, warnings
import workbench as wb
warnings.simplefilter("ignore")
assert wb.interrupted() is None
data = wb.Dataset([[float(row % 2), row % 7 / 7, row % 11 / 11] for row in range(60)], [0, 1] * 30)
model = wb.nn.Sequential([wb.nn.Dense(16), wb.nn.ReLU(), wb.nn.Dense(2)])
short = wb.Experiment(model, data, steps=wb.Steps(9, batch_size=8), pruning=wb.Pruning(wb.Cubic(1, 30, 0.5)))
endless = short.replace(steps=wb.Steps(10**6, batch_size=8, batches_per_superbatch=10**6))
paused = short.run(progress=False, until_step=1)
went_on = []

def interrupt(report):
    if not pressed:
        pressed.append(True)
        signal.raise_signal(signal.SIGINT)
"""


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kernel():
    manager, client = start_new_kernel()
    try:
        assert reply(client, client.execute(SETUP))["status"] == "ok"
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def reply(client, request):
    message = client.get_shell_msg(timeout=300)
    assert message["parent_header"]["msg_id"] == request
    return message["content"]


def check_that_nothing_more_runs(client, cell, claim, meanwhile=lambda: None):
    requests = [client.execute(f"pressed = []\n{cell}\nwent_on.append(1)"), client.execute("went_on.append(2)")]
    meanwhile()
    first, queued = (reply(client, request) for request in requests)
    assert (first["ename"], queued["status"]) == ("KeyboardInterrupt", "aborted")
    assert "wb.interrupted()" in first["evalue"]
    check = f"stopped = wb.interrupted()\nassert not went_on\nassert {claim}"
    while (answer := reply(client, client.execute(check)))["status"] == "aborted":
        pass  # The kernel goes on refusing cells for a moment.
    assert answer["status"] == "ok", answer


@pytest.mark.parametrize(
    ("cell", "claim"),
    [
        ("short.run(progress=interrupt)", "stopped.step == 1 and stopped.resume().status == 'finished'"),
        ("paused.resume(progress=interrupt)", "stopped is paused"),
        ("paused.branch(None, progress=interrupt)", "stopped.experiment.pruning is None"),
        ("wb.sweep(short, {'a': None}, seeds=9, progress=interrupt)", "1 <= len(stopped.runs) < 9"),
        ("wb.shrink(short, wb.Budget(multiplies=40), progress=interrupt)", "repr(stopped).startswith('Shrink')"),
    ],
    ids=["run", "resume", "branch", "sweep", "shrink"],
)
def test_an_interrupted_call_ends_its_cell_and_those_queued(kernel, cell, claim):
    if "shrink" in cell:
        pytest.importorskip("optuna")
    check_that_nothing_more_runs(kernel[1], cell, claim)


@pytest.mark.parametrize(
    ("start", "claim"),
    [
        ("work = endless.run(background=True)", "stopped is work and work.status == 'stopped'"),
        ("work = wb.Tuner(endless)\nwork.train()\nwhile not work.runs: pass", "stopped is work.chosen"),
    ],
    ids=["run", "Tuner"],
)
def test_the_interrupt_button_during_wait_does_the_same(kernel, start, claim):
    manager, client = kernel

    def press_once_the_panel_asks_for_it():
        while "Interrupt the kernel to stop" not in str(client.get_iopub_msg(timeout=300)["content"]):
            pass
        manager.interrupt_kernel()

    assert reply(client, client.execute(f"{start}\ndisplay(work)"))["status"] == "ok"
    check_that_nothing_more_runs(client, "work.wait()", claim, press_once_the_panel_asks_for_it)
