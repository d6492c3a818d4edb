import pickle
import signal
import threading

import numpy as np
import pytest

import workbench as wb
from tests.training import cases
from workbench import optim
from workbench._engines.native.session import NativeSession
from workbench._training import pieces
from workbench._training.task import Task


@pytest.fixture(scope="module")
def uninterrupted():
    return cases.result(cases.experiment().run(progress=False))


def after_engine_call(monkeypatch, method, number, action):
    """Do `action` once, at the worst moment: when the engine has moved on and the loop has not yet heard."""
    original, count = getattr(NativeSession, method), iter(range(1, 10**6))

    def hooked(*arguments, **options):
        outcome = original(*arguments, **options)
        if next(count) == number:
            action()
        return outcome

    monkeypatch.setattr(NativeSession, method, hooked)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize(("method", "number"), [("train", 1), ("train", 4), ("evaluate", 2), ("export", 2)])
def test_ctrl_c_leaves_a_stopped_run_that_resumes(monkeypatch, uninterrupted, method, number, presses):
    after_engine_call(monkeypatch, method, number, lambda: [ctrl_c() for _ in range(presses)])
    experiment = cases.experiment()
    with pytest.raises(KeyboardInterrupt):
        experiment.run(progress=False)
    run = wb.interrupted()
    assert run.experiment is experiment
    assert run.status == "stopped"
    assert presses == 2 or run.step > 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert cases.result(run.resume(progress=False)) == uninterrupted


def test_an_interrupt_raised_by_a_progress_function_stops_too(uninterrupted):
    def interrupt(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cases.experiment().run(progress=interrupt)
    assert wb.interrupted().step == 1
    assert cases.result(wb.interrupted().resume(progress=False)) == uninterrupted


def test_an_interrupt_is_raised_after_the_checkpoint_and_the_last_word_of_the_view(monkeypatch, tmp_path, capsys):
    after_engine_call(monkeypatch, "train", 1, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        cases.experiment().run(checkpoint=tmp_path / "run")
    assert wb.load_run(tmp_path / "run").step == wb.interrupted().step == 1
    assert "Interrupted. wb.interrupted() gives this run" in capsys.readouterr().out


def test_an_interrupt_that_comes_too_late_to_stop_the_run_is_still_raised():
    with pytest.raises(KeyboardInterrupt):
        cases.experiment().run(progress=lambda report: getattr(report, "step", 0) == 48 and ctrl_c())
    assert wb.interrupted().status == "finished"


def test_ctrl_c_in_wait_stops_a_background_run():
    def press_once_waiting(report):
        if cases.main_thread_is_in(Task.join) and not pressed.is_set():
            pressed.set()
            ctrl_c()

    pressed = threading.Event()
    run = cases.endless().run(progress=press_once_waiting, background=True)
    with pytest.raises(KeyboardInterrupt):
        run.wait()
    assert wb.interrupted() is run
    assert run.wait().status == "stopped"


def test_a_background_run_can_be_read_stopped_and_resumed():
    reported = threading.Event()
    run = cases.endless().run(progress=lambda _: reported.set(), background=True)
    try:
        assert reported.wait(600)
        assert (run.status, run.history.empty, run.trace.empty) == ("running", True, False)
        with pytest.raises(RuntimeError, match="already training"):
            run.resume()
    finally:
        run.stop()
    assert run.wait().status == "stopped"
    with pytest.raises(ValueError, match=r"until_step \(0\) must be between the run's step"):
        run.resume(until_step=0)
    end = run.step + 30
    run.resume(progress=False, until_step=end, background=True).wait()
    assert cases.result(run) == cases.result(cases.endless().run(progress=False, until_step=end))


def test_resume_straight_after_stop_waits_for_the_stop(uninterrupted):
    run = cases.experiment().run(progress=False, background=True)
    run.stop()
    assert cases.result(run.resume(progress=False)) == uninterrupted
    assert cases.result(run.resume(progress=False)) == uninterrupted


def test_stop_ends_the_run_after_the_engine_call_in_progress(monkeypatch):
    run = cases.experiment().run(progress=False, until_step=5)
    after_engine_call(monkeypatch, "train", 1, run.stop)
    assert (run.resume(progress=False).step, run.status) == (6, "stopped")


def test_stop_does_not_wait_for_a_long_validation(monkeypatch, tmp_path):
    monkeypatch.setattr(pieces, "_WORK_PER_PIECE", 1)
    pair = cases.signals().train
    experiment = cases.experiment().replace(data=wb.Dataset(*pair, validation=pair))
    expected, run = cases.result(experiment.run(progress=False)), experiment.run(progress=False, until_step=0)
    after_engine_call(monkeypatch, "evaluate", 1, run.stop)
    run.resume(progress=False, checkpoint=tmp_path / "run")
    assert (run.status, run.step, len(run.history)) == ("stopped", 12, 0)
    assert cases.result(wb.load_run(tmp_path / "run", experiment.data).resume(progress=False)) == expected


@pytest.mark.slow
def test_a_process_ends_cleanly_with_a_run_in_the_background(tmp_path):
    script = """
import threading
going = threading.Event()
cases.endless().run(progress=lambda _: going.set(), background=True, checkpoint=sys.argv[1])
going.wait()
"""
    cases.output_of(script, tmp_path / "run")
    assert wb.load_run(tmp_path / "run").step > 0


@pytest.mark.slow
def test_a_process_ends_cleanly_with_a_tuner_at_work(tmp_path):
    script = """
import time
tuner = wb.Tuner(cases.endless(), directory=sys.argv[1])
tuner.train()
while not any(run.step for run in tuner.runs.values()):
    time.sleep(0.01)
"""
    cases.output_of(script, tmp_path)
    assert [wb.load_run(path).status for path in tmp_path.iterdir()] == ["stopped"]


@pytest.mark.parametrize("background", [False, True])
def test_divergence_raises_with_the_last_good_state(background, tmp_path):
    experiment = cases.experiment(optimizer=optim.SGD(optim.Cosine(12, warmup_steps=48), weight_decay=4), pruning=None)
    with pytest.raises(wb.DivergedError, match=r"diverged: .* (step \d+|\d+ steps); try a lower") as caught:
        experiment.run(progress=False, background=background, checkpoint=tmp_path / "run").wait()
    run = caught.value.run
    assert (run.status, run.step % 12, run.step > 0) == ("failed", 0, True)
    good = cases.result(experiment.run(progress=False, until_step=run.step)) | {"status": "failed"}
    assert cases.result(run) == cases.result(pickle.loads(pickle.dumps(caught.value)).run) == good
    assert np.isfinite(run.history["val_loss"]).all()


def test_a_pause_never_keeps_weights_that_are_not_finite():
    experiment = cases.experiment(optimizer=optim.SGD(1e38, weight_decay=1e3))
    with pytest.raises(wb.DivergedError, match="'dense_1' holds NaN or infinity after 1 steps") as caught:
        experiment.run(progress=False, until_step=1)
    assert caught.value.run.step == 0


@pytest.mark.parametrize(
    "misbehave",
    [lambda layer: 1 / 0, lambda layer: layer.weights * np.nan, lambda layer: layer.weights[0]],
    ids=["raises", "nan", "wrong shape"],
)
def test_a_failing_criterion_stops_the_run_at_its_last_good_state(misbehave):
    def criterion(layer):
        return misbehave(layer) if broken and (layer.step, layer.name) == (27, "dense_2") else np.abs(layer.weights)

    broken, experiment = True, cases.experiment(pruning=wb.Pruning(cases.CUBIC, criterion=criterion))
    with pytest.raises(ValueError, match="step 27") as caught:
        experiment.run(progress=False)
    assert "dense_2" in str(caught.value)
    run = caught.value.run
    assert cases.result(run) == cases.result(experiment.run(progress=False, until_step=27)) | {"status": "failed"}
    broken = False
    assert cases.result(run.resume(progress=False)) == cases.result(experiment.run(progress=False))


def test_wait_raises_what_the_worker_raised(uninterrupted):
    run = cases.experiment().run(progress=lambda report: 1 / 0, background=True)
    with pytest.raises(ZeroDivisionError):
        run.wait()
    assert (run.status, run.step) == ("failed", 1)
    assert cases.result(run.resume(progress=False)) == uninterrupted


def test_a_progress_function_cannot_wait_for_its_own_run():
    run = cases.experiment().run(progress=False, until_step=0)
    with pytest.raises(RuntimeError, match="cannot wait"):
        run.resume(progress=lambda _: run.wait())
