"""Training from the Tuner: branching, stopping, outdating, failing and closing."""

import _thread
import gc
import threading
import time
import weakref

import ipywidgets
import numpy as np
import pytest

import workbench as wb
from tests.training.cases import main_thread_is_in
from tests.views.tuner.helpers import (
    PATIENCE_SECONDS,
    assert_same_bits,
    drag,
    row,
    set_controls,
    small_experiment,
    text,
    train,
    until,
)
from workbench import optim
from workbench._runs.experiment import record_of
from workbench._views.tuner.jobs import single_run
from workbench._views.tuner.model.job_queue import JobQueue, TunerJob


def test_a_run_and_its_baseline_equal_those_of_a_script(tuner, experiment):
    train(tuner)
    assert list(tuner.runs) == ["dense", "run 1"]
    assert_same_bits(tuner.runs["run 1"], experiment.run(progress=False))
    assert_same_bits(tuner.runs["dense"], experiment.replace(pruning=None).run(progress=False))
    assert tuner.runs["dense"].reused_steps == 30


def test_it_branches_from_the_run_that_shares_most(tuner):
    train(tuner, schedule="one-shot", start_step=55)
    train(tuner, start_step=5)
    assert train(tuner, start_step=55, final_sparsity=0.5).run.reused_steps == 55
    run = train(tuner, start_step=90).run
    assert run.reused_steps == 80
    assert "shares its first 80 steps with dense" in text(tuner._panel.status.headline)
    assert_same_bits(run, tuner.experiment.run(progress=False))


def test_the_same_settings_are_not_trained_twice(tuner):
    first = train(tuner)
    train(tuner, final_sparsity=0.5)
    assert train(tuner, final_sparsity=0.8) is first
    assert list(tuner.runs) == ["dense", "run 1", "run 2"]


def test_train_on_change_is_the_default_only_for_quick_runs(experiment):
    for steps, expected in ((experiment.steps, True), (wb.Steps(100_000, batch_size=16), False)):
        tuner = wb.Tuner(experiment.replace(steps=steps))
        assert tuner.controls["train_on_change"].value is expected
        assert tuner.runs == {}
        tuner.close()


def test_a_handle_trains_when_it_is_let_go_and_not_before(make_tuner, experiment):
    tuner = make_tuner(experiment, train_on_change=True)
    for step in (10, 10, 20, 20):
        drag(tuner, "start_step", x=step, event="drag")
        tuner.wait()
    assert tuner.runs == {}
    drag(tuner, "start_step", x=20)
    tuner.wait()
    assert tuner.runs["run 1"].experiment.pruning.schedule.start_step == 20


def test_a_change_cancels_the_run_that_it_outdates(make_tuner, gate):
    tuner = make_tuner(gate.experiment(), train_on_change=True)
    set_controls(tuner, final_sparsity=0.6)
    gate.wait_until_reached()
    outdated = tuner.runs["run 1"]
    set_controls(tuner, final_sparsity=0.7)
    gate.open_once_stopping(outdated)
    tuner.wait()
    assert outdated.status == "stopped"
    assert list(tuner.runs) == ["dense", "run 1"]
    assert tuner.runs["run 1"].history["sparsity"].iloc[-1] == 0.7


def test_a_run_that_starts_at_once_is_outdated_by_the_next_move_even_if_it_has_finished(
    make_tuner, experiment, monkeypatch
):
    monkeypatch.setattr(single_run, "SETTLE_SECONDS", PATIENCE_SECONDS)
    tuner = make_tuner(experiment, train_on_change=True)
    set_controls(tuner, final_sparsity=0.6)
    until(lambda: [run.status for run in tuner.runs.values()] == ["finished"])
    drag(tuner, "final_sparsity", y=0.7)
    tuner.wait()
    assert tuner.table["final_sparsity"].tolist()[1:] == [0.7]
    assert list(tuner.runs) == ["dense", "run 1"]


def test_without_train_on_change_a_move_leaves_the_run_alone(make_tuner, gate):
    tuner = make_tuner(gate.experiment())
    tuner.train()
    gate.wait_until_reached()
    tuner.train()
    set_controls(tuner, final_sparsity=0.7)
    gate.open()
    tuner.wait()
    assert [run.history["sparsity"].iloc[-1] for run in tuner.runs.values()] == [0, 0.8]


@pytest.mark.slow
def test_the_charts_and_the_progress_are_live(make_tuner, gate):
    tuner = make_tuner(gate.experiment())
    tuner.train()
    gate.wait_until_reached()
    charts = tuner._panel.charts
    until(lambda: len(charts.loss.focus.x) == 50)
    with tuner._state.lock:
        run = tuner.runs["run 1"]
        np.testing.assert_allclose(charts.loss.focus.y, run.trace["loss"].rolling(5, min_periods=1).mean())
        drawn = np.interp(run.trace["step"], charts.schedule.focus.x, charts.schedule.focus.y)
        np.testing.assert_array_equal(drawn, run.trace["sparsity"])
        np.testing.assert_array_equal(tuner._panel.trade_off.focus.y, run.history["val_loss"])
        assert f"dense_2 {1 - record_of(run).alive['dense_2'] / 48:.1%}" in text(charts.layers)
        assert "(training)" in text(row(tuner, "run 1").cells)
    until(lambda: "run 1 training, at step 50 of 100" in text(tuner._panel.status.headline))
    assert f"superbatch 2/5: val loss {run.history['val_loss'].iloc[-1]:#.3g}" in text(tuner._panel.status.headline)


def test_the_status_describes_the_chosen_run_and_names_no_removed_one(tuner):
    headline = tuner._panel.status.headline
    loss = train(tuner).run.history["val_loss"].iloc[-1]
    assert text(headline).startswith(f"run 1 finished its 100 steps After superbatch 5/5: val loss {loss:#.3g},")
    train(tuner, final_sparsity=0.5)
    row(tuner, "run 1").label.value = "first"
    assert "run 2 finished its 100 steps; shares its first 30 steps with first" in text(headline)
    row(tuner, "first").remove.click()
    assert "first" not in text(headline)
    row(tuner, "run 2").remove.click()
    assert text(headline).startswith("dense finished its 100 steps After")


def test_stop_keeps_the_run_and_train_carries_it_on(make_tuner, gate):
    tuner = make_tuner(gate.experiment())
    stop = tuner._panel.buttons["stop"]
    assert stop.disabled
    tuner.train()
    gate.wait_until_reached()
    assert not stop.disabled
    stop.click()
    gate.open_once_stopping(run := tuner.runs["run 1"])
    tuner.wait()
    assert list(tuner.runs) == ["run 1"]
    assert f"(stopped at step {run.step})" in text(row(tuner, "run 1").cells)
    assert f"until_step={run.step}" in tuner.code()
    assert f"stopped at step {run.step} of 100" in text(tuner._panel.status.headline)
    assert f"width: {run.step}.0%" in tuner._panel.status.headline.value
    assert stop.disabled
    assert train(tuner).run is run
    assert_same_bits(run, tuner.experiment.run(progress=False))


def interrupt_once_reached(gate, tuner, waiting_in):
    def interrupt():
        gate.wait_until_reached()
        until(lambda: len(tuner._panel.charts.loss.focus.x))
        # On a busy machine the run gets here while the caller is still drawing, or starting a thread.
        until(lambda: main_thread_is_in(waiting_in) and not main_thread_is_in(threading.Thread.start))
        _thread.interrupt_main()
        gate.open_once_stopping(tuner._state.runs.chosen.run)

    thread = threading.Thread(target=interrupt)
    thread.start()
    return thread


def test_interrupting_wait_stops_the_run(make_tuner, gate):
    tuner = make_tuner(gate.experiment())
    interrupter = interrupt_once_reached(gate, tuner, JobQueue.wait)
    with pytest.raises(KeyboardInterrupt):
        train(tuner)
    interrupter.join()
    assert wb.interrupted() is tuner.runs["run 1"]
    assert "Interrupted" in text(tuner._panel.status.notes)
    assert tuner.runs["run 1"].status == "stopped"


def test_divergence_shows_in_the_panel(make_tuner):
    tuner = make_tuner(small_experiment(optimizer=optim.SGD(1e30)))
    assert train(tuner).run.status == "failed"
    assert "run 1 failed. DivergedError" in text(tuner._panel.status.remarks)
    assert "failed at step" in text(row(tuner, "run 1").cells)


def test_an_error_shows_as_text_and_the_tuner_stays_usable(make_tuner):
    def faulty(layer):
        raise KeyError("<b>no scores</b>")

    tuner = make_tuner(small_experiment(pruning=wb.Pruning(wb.OneShot(30, 0.5), criterion=faulty)))
    train(tuner)
    assert "<b>no scores</b>" in text(tuner._panel.status.remarks)
    assert train(tuner, criterion="magnitude").run.status == "finished"
    assert text(tuner._panel.status.remarks) == ""


def test_warnings_go_to_the_panel(make_tuner):
    tuner = make_tuner(small_experiment(pruning=wb.Pruning(wb.Cubic(0, 500, 0.9))))
    assert train(tuner).run.status == "finished"
    assert "500" in text(tuner._panel.warnings)
    set_controls(tuner, end_step=50)
    assert text(tuner._panel.warnings) == ""


def test_a_layer_that_reaches_its_floor_while_training_is_reported(make_tuner):
    def favour_the_first(layer):
        return np.full(layer.weights.shape, float(layer.name == "dense_1"))

    tuner = make_tuner(small_experiment(pruning=wb.Pruning(wb.OneShot(30, 0.5), criterion=favour_the_first)))
    train(tuner)
    assert "dense_2" in text(tuner._panel.status.remarks)


def test_on_colab_it_trains_and_draws_in_the_foreground(colab, make_tuner, experiment):
    tuner, threads = make_tuner(experiment, train_on_change=True), set()
    tuner._panel.charts.loss.focus.observe(lambda _: threads.add(threading.current_thread()), "y")
    set_controls(tuner, final_sparsity=0.5)
    assert [run.status for run in tuner.runs.values()] == ["finished", "finished"]
    assert threads == {threading.current_thread()}
    assert colab == ["enabled"]
    assert tuner._panel.buttons["stop"].layout.display == "none"
    assert not tuner.controls["start_step"].continuous_update


@pytest.mark.slow
def test_on_colab_interrupt_stops_the_run(colab, make_tuner, gate):
    tuner = make_tuner(gate.experiment())
    interrupter = interrupt_once_reached(gate, tuner, TunerJob.follow)
    with pytest.raises(KeyboardInterrupt):
        tuner.train()
    interrupter.join()
    assert wb.interrupted() is tuner.runs["run 1"]
    assert tuner.runs["run 1"].status == "stopped"


def open_widgets():
    return {id(item) for item in gc.get_objects() if issubclass(type(item), ipywidgets.Widget) and item.comm}


@pytest.mark.slow
def test_close_frees_every_widget_and_keeps_the_results(experiment):
    before = open_widgets()
    tuner = wb.Tuner(experiment)
    train(tuner)
    assert "application/vnd.jupyter.widget-view+json" in tuner._repr_mimebundle_()
    tuner.close()
    tuner.close()
    assert open_widgets() <= before
    assert tuner._repr_mimebundle_() == {"text/plain": repr(tuner)}
    assert "wb.Cubic(30, 70, 0.8, frequency=5)" in tuner.code()
    with pytest.raises(ValueError, match="closed"):
        tuner.train()
    run = weakref.ref(tuner.runs["run 1"])
    del tuner
    until(lambda: gc.collect() is not None and run() is None)


@pytest.mark.slow
def test_a_storm_of_clicks_and_moves_leaves_sound_runs(make_tuner, experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "workbench._views.tuner.model.run_list.MAX_UNPINNED", 1000
    )  # A dropped run would keep its file.
    tuner, rng = make_tuner(experiment, train_on_change=True, directory=tmp_path), np.random.default_rng(0)
    for _ in range(150):
        with tuner._state.lock:
            rows = list(tuner._panel.table.rows.values())
        buttons = [tuner._panel.buttons["stop"], tuner._panel.buttons["train"]]
        buttons += [
            button for line in rows[-1:] for button in (line.pin, line.restore, line.remove, line.undo) if button
        ]
        drag(tuner, "start_step", x=rng.integers(100))
        time.sleep(rng.uniform(0, 0.02))
        buttons[rng.integers(len(buttons))].click()
        assert [note for note in tuner._state.notes if note.level == "error"] == []
    assert train(tuner).run.status == "finished"
    assert len({path.stem for path in tmp_path.iterdir()}) == len(tuner.runs)
    for run in tuner.runs.values():
        assert_same_bits(run, run.experiment.run(progress=False, until_step=run.step))
