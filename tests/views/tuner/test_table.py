"""The table of runs, the code that reproduces one, and saving one."""

import gc
import weakref

import numpy as np
import pytest

import workbench as wb
from tests.views.tuner.helpers import (
    assert_same_bits,
    blobs,
    labels_in_table,
    row,
    small_experiment,
    text,
    train,
    until,
)
from workbench import nn, optim
from workbench._training.experiment import record_of
from workbench._views.tuner import run_list


def test_a_row_gives_the_settings_the_scores_and_the_costs(tuner, tmp_path):
    run = train(tuner, criterion="lamp").run
    accuracy, dense = (tuner.runs[label].history["val_accuracy"].iloc[-1] for label in ("run 1", "dense"))
    run.network.save(tmp_path / "network")
    assert text(row(tuner, "run 1").cells) == (
        f"cubic to 80%, steps 30\N{EN DASH}70, every 5, lamp 80.0% {run.history['val_loss'].iloc[-1]:#.4g} "
        f"{accuracy:.2%} {100 * (accuracy - dense):+.2f} pt 48 {(tmp_path / 'network').stat().st_size:,}"
    )


def test_regression_compares_losses(make_tuner):
    x = np.random.default_rng(0).normal(size=(400, 12)).astype(np.float32)
    tuner = make_tuner(small_experiment(data=wb.Dataset(x, x[:, :3] / 2)))
    train(tuner)
    pruned, dense = (tuner.runs[label].history["val_loss"].iloc[-1] for label in ("run 1", "dense"))
    assert f"\N{EN DASH} {pruned - dense:+.3g} 48" in text(row(tuner, "run 1").cells)
    assert "accuracy" not in tuner._panel.table.order.options


def test_sorting_keeps_the_baseline_on_top(tuner):
    for sparsity in (0.5, 0.9, 0.7):
        train(tuner, final_sparsity=sparsity)
    assert labels_in_table(tuner) == ["dense", "run 3", "run 2", "run 1"]
    tuner._panel.table.order.value = "sparsity"
    assert labels_in_table(tuner) == ["dense", "run 2", "run 3", "run 1"]
    tuner._panel.table.order.value = "loss"
    losses = [tuner.runs[label].history["val_loss"].iloc[-1] for label in labels_in_table(tuner)[1:]]
    assert losses == sorted(losses)


def test_a_run_keeps_its_colour_everywhere_when_others_go(tuner):
    entries = [train(tuner, final_sparsity=sparsity) for sparsity in (0.5, 0.6, 0.7)]
    colors = [row(tuner, label).choose.style.button_color for label in ("dense", "run 2", "run 3")]
    row(tuner, "run 1").remove.click()
    charts = tuner._panel.charts
    assert len(set(colors)) == 3
    assert charts.finals.colors == colors
    for chart in (charts.schedule, charts.loss):
        assert chart.others.colors + chart.focus.colors == colors
    row(tuner, "run 2").pin.click()
    assert charts.frontier.others.colors + charts.frontier.focus.colors == colors[1:]
    np.testing.assert_array_equal(charts.schedule.others.y[1], entries[1].run.trace["sparsity"])


def test_restore_brings_back_the_settings_and_the_code_without_training(make_tuner, experiment):
    tuner = make_tuner(experiment, train_on_change=True)
    first = train(tuner, schedule="iterative", rounds=3, pattern="channel")
    code = tuner.code()
    train(tuner, schedule="linear", start_step=1, pattern="unstructured")
    row(tuner, "run 1").restore.click()
    tuner.wait()
    assert tuner.experiment.pruning == first.pruning
    assert (tuner.controls["schedule"].value, tuner.controls["start_step"].value) == ("iterative", 30)
    assert tuner.code() == code
    assert len(tuner.runs) == 3


def test_unpinned_runs_are_capped_and_really_freed(tuner, monkeypatch):
    monkeypatch.setattr(run_list, "MAX_UNPINNED", 2)
    train(tuner, final_sparsity=0.1)
    row(tuner, "run 1").pin.click()
    dropped = weakref.ref(train(tuner, final_sparsity=0.2).run)
    for sparsity in (0.3, 0.4, 0.5):
        train(tuner, final_sparsity=sparsity)
    assert list(tuner.runs) == ["dense", "run 1", "run 4", "run 5"]
    until(lambda: gc.collect() is not None and dropped() is None)


def test_only_the_baseline_and_the_latest_runs_keep_snapshots(tuner):
    for start in range(10, 17):
        train(tuner, start_step=start)
    holders = [label for label, run in tuner.runs.items() if record_of(run).snapshots]
    assert holders[0] == "dense"
    assert holders[-1] == "run 7"
    assert len(holders) == 1 + run_list.MAX_WITH_SNAPSHOTS


def test_removing_the_run_in_training_stops_it(make_tuner, gate):
    tuner = make_tuner(gate.experiment())
    tuner.train()
    gate.wait_until_reached()
    until(lambda: tuner._panel.table.rows)
    run = tuner.runs["run 1"]
    row(tuner, "run 1").remove.click()
    gate.open_once_stopping(run)
    tuner.wait()
    assert (run.status, tuner.runs) == ("stopped", {})


def test_labels_stay_unique_and_stay_text(tuner):
    train(tuner)
    train(tuner, final_sparsity=0.5)
    label = "<img src=x> & ../$a$"
    row(tuner, "run 1").label.value = label
    row(tuner, "run 2").label.value = label
    row(tuner, f"{label} (2)").label.value = "  "
    assert list(tuner.runs) == ["dense", label, f"{label} (2)"]
    assert labels_in_table(tuner) == ["dense", f"{label} (2)", label]
    for widget in (tuner._panel.charts.layers, tuner._panel.status.headline, tuner._panel._code_title):
        assert "<img" not in widget.value
    assert label in text(tuner._panel.charts.layers)
    assert tuner._panel.path.placeholder == "img-src-x-a-2.safetensors"


def run_code(tuner, **names):
    exec(tuner.code().replace(".run(", ".run(progress=False, "), names)
    return names["run"]


def test_the_code_alone_reproduces_a_run_on_bundled_data(make_tuner):
    layers = [nn.Dense(8, name="it's <b>Dense(3)</b>"), nn.Residual([nn.ReLU(), nn.Dense(8)]), nn.Dense(2, name="out")]
    pruning = wb.Pruning(
        wb.Piecewise({3: 0.2, 9: 0.5}), allocation={"dense_2": 2}, pattern=wb.Block(2, 2), exclude=["out"]
    )
    optimizer = optim.SGD(optim.StepDecay(0.1, [5]), momentum=0.9)
    tuner = make_tuner(
        wb.Experiment(
            nn.Sequential(layers),
            wb.datasets.breast_cancer(),
            steps=wb.Steps(2, batch_size=32),
            optimizer=optimizer,
            pruning=pruning,
            seed=7,
        )
    )
    first = train(tuner)
    train(tuner, criterion="random")
    assert_same_bits(run_code(tuner), tuner.runs["run 2"])
    row(tuner, "run 1").choose.click()
    assert_same_bits(run_code(tuner), first.run)
    assert text(tuner._panel.code) == " ".join(tuner.code().split())


def test_the_code_names_what_it_cannot_rebuild(make_tuner, experiment):
    def squared(layer):
        return layer.weights**2

    network = experiment.model.build((12,), seed=5)
    tuner = make_tuner(experiment.replace(model=network, pruning=experiment.pruning.replace(criterion=squared)))
    run = train(tuner).run
    assert [line.split()[2] for line in tuner.code().splitlines() if "Needs" in line] == [
        "network:",
        "data:",
        "squared:",
    ]
    assert_same_bits(run_code(tuner, network=network, data=blobs(), squared=squared), run)


def test_the_chosen_run_and_its_network_can_be_saved(tuner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tuner._panel.buttons["save_run"].disabled
    run = train(tuner).run
    tuner._panel.buttons["save_run"].click()
    tuner._panel.buttons["save_network"].click()
    assert_same_bits(wb.load_run("run-1.safetensors"), run)
    assert wb.load_network("run-1-network.safetensors").sparsity == pytest.approx(0.8)


@pytest.mark.parametrize(("name", "message"), [("mine", "exists already"), ("missing/run", "could not be saved")])
def test_saving_overwrites_nothing_and_says_why_it_failed(tuner, tmp_path, name, message):
    (tmp_path / "mine").write_text("precious")
    train(tuner)
    tuner._panel.path.value = str(tmp_path / name)
    tuner._panel.buttons["save_run"].click()
    assert message in text(tuner._panel.status.notes)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
