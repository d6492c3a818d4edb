"""The table of runs, the code that reproduces one, and saving one."""

import gc
import re
import weakref
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.views.tuner.helpers import (
    assert_same_bits,
    blobs,
    labels_in_table,
    lines_of_table,
    press,
    row,
    set_controls,
    set_device,
    small_experiment,
    text,
    train,
    until,
)
from workbench import nn, optim
from workbench._runs.experiment import record_of
from workbench._views.tuner.model import run_list
from workbench._views.tuner.model.formatting import score_text
from workbench._views.tuner.widgets import panel


def test_a_row_gives_the_settings_the_scores_and_the_costs(tuner):
    run = train(tuner, criterion="lamp").run
    accuracy, dense = (tuner.runs[label].history["val_accuracy"].iloc[-1] for label in ("run 1", "dense"))
    flash, ram, cycles = run.network.footprint()[["flash_bytes", "ram_bytes", "cycles"]]
    assert text(row(tuner, "run 1").cells) == (
        f"cubic to 80%, steps 30\N{EN DASH}70, every 5, lamp 80.0% {run.history['val_loss'].iloc[-1]:#.3g} "
        f"{accuracy:.2%} {100 * (accuracy - dense):+.2f} pt {flash / 1000:.2f} kB {ram} B "
        + (f"{cycles / 1000:.2f}k" if cycles > 999 else f"{cycles}")
    )


def test_the_table_as_a_dataframe_has_the_figures_and_the_settings(tuner, tmp_path):
    assert (len(tuner.table), tuner.chosen) == (0, None)
    columns = list(tuner.table)
    first = train(tuner, criterion="lamp").run
    train(tuner, schedule="one-shot", pattern=wb.NM(2, 4), final_sparsity=0.5)
    assert list(tuner.table) == columns
    assert tuner.table["label"].tolist() == labels_in_table(tuner)
    table = tuner.table.set_index("label")
    first.network.save(tmp_path / "network")
    scores = first.history.iloc[-1][["sparsity", "val_loss", "val_accuracy"]].to_dict()
    expected = scores | first.network.footprint().drop("arena_bytes").to_dict()
    expected |= {"vs_dense": scores["val_accuracy"] - table["val_accuracy"]["dense"], "status": "finished"}
    expected |= {"multiplies": 48, "file_bytes": (tmp_path / "network").stat().st_size}
    expected |= {"schedule": "cubic", "final_sparsity": 0.8, "start_step": 30, "end_step": 70, "criterion": "lamp"}
    assert table.loc["run 1", list(expected)].to_dict() == expected
    assert table.loc["run 2", ["schedule", "pattern"]].tolist() == ["one-shot", "2:4"]
    assert table.loc["run 2", ["end_step", "frequency", "allocation"]].isna().all()
    assert tuner.chosen is tuner.runs["run 2"]
    row(tuner, "run 1").choose.click()
    assert tuner.chosen is first


def test_a_regression_has_only_the_columns_that_apply_to_three_figures(make_tuner):
    x = np.random.default_rng(0).normal(size=(400, 12)).astype(np.float32)
    tuner = make_tuner(small_experiment(data=wb.Dataset(x, x[:, :3] * 3e4, scale_targets=False)))
    train(tuner)
    press(tuner, "repeat")
    pruned, dense = (tuner.runs[label].history["val_loss"].iloc[-1] for label in ("run 1", "dense"))
    cells = re.search(r"80.0% ([\d.]+)M [\d.]+M ±[\d.]+M ([-+][\d.,]+)(M?) ", text(row(tuner, "run 1").cells))
    assert 1e6 * float(cells[1]) == pytest.approx(pruned, rel=5e-3)
    assert float(cells[2].replace(",", "")) * (1e6 if cells[3] else 1) == pytest.approx(pruned - dense, rel=5e-3)
    assert "accuracy" not in text(tuner._panel.table.titles) + " ".join(tuner.table)
    assert "accuracy" not in dict(tuner._panel.table.order.options)


@pytest.mark.parametrize("scale", [1e-7, 1e-3, 1, 1e2, 1e4, 1e5, 1e7, 1e10])
def test_a_score_of_any_size_is_short_and_reads_back(scale):
    def read(shown):
        return float(shown.replace(",", "").translate(str.maketrans({"k": "e3", "M": "e6", "G": "e9"})))

    for value in scale * np.array([1.27, 9.996, -4.5]):
        shown = score_text("val_mae", value)
        assert read(shown) == pytest.approx(value, rel=5e-3)
        assert len(shown) <= 8
        assert "e" not in shown or scale < 1e-4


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
    charts, trade_off = tuner._panel.charts, tuner._panel.trade_off
    assert len(set(colors)) == 3
    assert trade_off.finals.colors == colors
    assert [line.get_color() for line in wb.plot_runs(tuner.runs).legends[0].get_lines()] == colors
    mixed = {"other": entries[0].run.branch(None, progress=False), "kept": tuner.runs["run 3"]}
    other, kept = (line.get_color() for line in wb.plot_runs(mixed).axes[-1].get_lines())
    assert other != kept == colors[2]
    for chart in (charts.schedule, charts.loss):
        assert chart.others.colors + chart.focus.colors == colors
    row(tuner, "run 2").pin.click()
    assert trade_off.others.colors + trade_off.focus.colors == colors[1:]
    trace, drawn = entries[1].run.trace, charts.schedule.others
    np.testing.assert_array_equal(np.interp(trace["step"], drawn.x[1], drawn.y[1]), trace["sparsity"])


def test_restore_brings_back_the_settings_and_the_code_without_training(make_tuner, experiment):
    tuner = make_tuner(experiment, train_on_change=False)  # On a busy machine, each control could get its own run.
    first = train(tuner, schedule="iterative", rounds=3, pattern="channel")
    code = tuner.code()
    train(tuner, schedule="linear", start_step=1, pattern="unstructured")
    tuner.controls["train_on_change"].value = True
    row(tuner, "run 1").restore.click()
    tuner.wait()
    assert tuner.experiment.pruning == first.pruning
    assert (tuner.controls["schedule"].value, tuner.controls["start_step"].value) == ("iterative", 30)
    assert tuner.code() == code
    assert len(tuner.runs) == 3


@pytest.mark.slow
def test_unpinned_runs_are_capped_and_really_freed(tuner, monkeypatch):
    monkeypatch.setattr(run_list, "MAX_UNPINNED", 2)
    train(tuner, final_sparsity=0.1)
    row(tuner, "run 1").pin.click()
    dropped = weakref.ref(train(tuner, final_sparsity=0.2).run)
    for sparsity in (0.3, 0.4, 0.5):
        train(tuner, final_sparsity=sparsity)
    assert list(tuner.runs) == ["dense", "run 1", "run 4", "run 5"]
    until(lambda: gc.collect() is not None and dropped() is None)


@pytest.mark.slow
def test_named_and_repeated_runs_are_kept_and_a_dropped_one_is_announced(tuner, monkeypatch):
    monkeypatch.setattr(run_list, "MAX_UNPINNED", 2)
    train(tuner, final_sparsity=0.1)
    row(tuner, "run 1").label.value = "mine"
    train(tuner, final_sparsity=0.2)
    press(tuner, "repeat")
    for sparsity in (0.3, 0.4, 0.5):
        train(tuner, final_sparsity=sparsity)
    assert list(tuner.runs) == ["dense", "mine", "run 2", "run 4", "run 5"]
    assert "Dropped run 3; run 4 is next" in text(tuner._panel.status.notes)


def test_only_the_snapshots_that_a_branch_is_likely_to_use_are_kept(tuner):
    for start in range(21, 28):
        train(tuner, start_step=start)
    steps = {label: [it.log.step for it in record_of(run).snapshots] for label, run in tuner.runs.items()}
    assert set(steps.pop("dense")) >= {20, 40, 60, 80}
    assert {label: it for label, it in steps.items() if it} == {f"run {n}": [20 + n] for n in range(4, 8)}


def test_a_second_click_on_the_cross_removes_nothing_more_and_undo_restores_the_file(make_tuner, experiment, tmp_path):
    tuner = make_tuner(experiment, directory=tmp_path)
    runs = [train(tuner, final_sparsity=sparsity).run for sparsity in (0.5, 0.6)]
    row(tuner, "run 2").pin.click()
    for _ in range(2):
        lines_of_table(tuner)[1].children[5].click()
    assert (list(tuner.runs), len(list(tmp_path.glob("*.safetensors")))) == (["dense", "run 1"], 2)
    row(tuner, "run 2").undo.click()
    assert tuner.chosen is runs[1]
    later = make_tuner(experiment, directory=tmp_path)
    assert later.table.set_index("label")["pinned"].to_dict() == {"dense": False, "run 2": True, "run 1": False}


def test_a_number_is_never_used_again(make_tuner, experiment, tmp_path):
    tuner = make_tuner(experiment, directory=tmp_path)
    train(tuner)
    row(tuner, "run 1").remove.click()
    assert train(tuner).label == "run 2"
    assert labels_in_table(tuner) == ["dense", "run 2"]
    row(tuner, "run 2").remove.click()
    assert train(make_tuner(experiment, directory=tmp_path)).label == "run 3"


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


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "npz"])
def test_the_code_loads_the_users_file(make_tuner, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    x, y = blobs().train
    if kind == "csv":
        table = pd.DataFrame(x).add_prefix("c").assign(**{"it's": y, "junk": y})
        table.to_csv("my 'data'.csv", sep=";", index=False)
        table[:50].to_csv("held.csv", sep=";", index=False)
        options = {"drop": iter(["junk"]), "validation": tmp_path / "held.csv", "seed": np.int64(3)}
        data = wb.Dataset.from_csv(Path("my 'data'.csv"), "it's", **options)
    else:
        np.savez("my 'data'.npz", a=x, y=y, b=x[:50], c=y[:50])
        data = wb.Dataset.from_npz("my 'data'.npz", x="a", validation=("b", "c"))
    tuner = make_tuner(small_experiment(data=data))
    run = train(tuner).run
    assert f"""("my 'data'.{kind}", """ in tuner.code()
    for folder in (tmp_path, tmp_path.parent):
        monkeypatch.chdir(folder)
        again = run_code(tuner)
        assert_same_bits(again, run)
        assert again.history["val_loss"].equals(run.history["val_loss"])


def test_the_code_asks_for_data_that_came_partly_from_memory(make_tuner, tmp_path):
    x, y = blobs().train
    np.savez(tmp_path / "data.npz", x=x, y=y)
    data = wb.Dataset.from_npz(tmp_path / "data.npz", validation=(x[:50], y[:50]))
    assert "# Needs data" in make_tuner(small_experiment(data=data)).code()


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
    assert message in text(tuner._panel.file_note)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize("going_on", ["edit the name", "choose", "move", "train", "change the device"])
def test_the_error_of_a_failed_save_goes_when_the_user_goes_on(tuner, tmp_path, going_on):
    train(tuner)
    tuner._panel.path.value = str(tmp_path / "missing" / "run")
    press(tuner, "save_run")
    assert "could not be saved" in text(tuner._panel.file_note)
    {
        "edit the name": lambda: setattr(tuner._panel.path, "value", ""),
        "choose": row(tuner, "dense").choose.click,
        "move": lambda: set_controls(tuner, start_step=3),
        "train": lambda: train(tuner),
        "change the device": lambda: set_device(tuner, bits=4),
    }[going_on]()
    assert text(tuner._panel.file_note) == ""


def test_the_error_of_the_directory_goes_once_the_run_is_saved(make_tuner, experiment, tmp_path, monkeypatch):
    tuner = make_tuner(experiment, directory=tmp_path)
    train(tuner)
    with monkeypatch.context() as patch:
        patch.setattr(tuner._state._directory, "save", Mock(side_effect=OSError("No space left on device")))
        row(tuner, "run 1").pin.click()
    assert "No space left" in text(tuner._panel.status.notes)
    row(tuner, "run 1").label.value = "mine"
    assert text(tuner._panel.status.notes) == ""


@pytest.mark.parametrize("name", ["export", "library", "report", "save_run", "save_network"])
def test_a_double_click_writes_once(tuner, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(panel, "DOUBLE_CLICK_SECONDS", 1000)  # However slow the machine is.
    train(tuner)
    for _ in range(2):
        tuner._panel.buttons[name].click()
        tuner.wait()
    assert len(list(tmp_path.iterdir())) == 1
    assert "exists already" not in text(tuner._panel.file_note)
    row(tuner, "dense").choose.click()
    tuner._panel.buttons[name].click()
    tuner.wait()
    assert len(list(tmp_path.iterdir())) == 2
