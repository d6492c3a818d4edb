"""Tuning toward a device: what fits, what is planned, "Fit the budget" and "Export C"."""

import re
import threading

import numpy as np
import pytest

import workbench as wb
from tests.views.tuner.helpers import (
    assert_same_bits,
    blobs,
    captions,
    press,
    row,
    set_controls,
    small_experiment,
    text,
    train,
)
from workbench import nn
from workbench._runs.folder import RunFolder, family_key
from workbench._views.tuner.jobs import files, studies
from workbench._views.tuner.model.trade_off import axis_position

BUDGET = wb.Budget(flash_bytes=2400)
BOARD = wb.Target("cortex-m0plus", mhz=48)


@pytest.fixture
def wide():
    return small_experiment(model=nn.Sequential([nn.Dense(64), nn.ReLU(), nn.Dense(32), nn.ReLU(), nn.Dense(3)]))


@pytest.fixture
def few_trials(monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setattr(studies, "FIT_TRIALS", 3)


def test_the_limit_is_drawn_and_runs_that_fit_are_marked(make_tuner, wide):
    tuner = make_tuner(wide, budget=BUDGET)
    for sparsity in (0.5, 0.95):
        train(tuner, final_sparsity=sparsity)
    fits = {label: BUDGET.fits(run.network) for label, run in tuner.runs.items()}
    assert fits == {"dense": False, "run 1": False, "run 2": True}
    assert tuner.table.set_index("label")["fits"].to_dict() == fits
    assert {label: "fits" in text(row(tuner, label).cells) for label in fits} == fits
    chart = tuner._panel.trade_off
    assert chart.limit.x.tolist() == [axis_position("flash_bytes", 2400)] * 2
    assert chart.rings.x.tolist() == [x for x in chart.finals.x if x < chart.limit.x[0]] == [chart.finals.x[2]]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"pattern": "channel"}, {"criterion": "wanda", "allocation": "erk"}])
def test_the_planned_footprint_follows_the_sliders_and_is_near_the_truth(make_tuner, wide, options):
    tuner, planned = make_tuner(wide, budget=wb.Budget(flash_bytes=3000)), {}
    for sparsity, verdict in ((0.3, "likely over the budget"), (0.95, "should fit")):
        set_controls(tuner, final_sparsity=sparsity, **options)
        assert text(tuner._panel.device.heading) == f"Forecast for the sliders: {verdict}"
        planned[sparsity] = 1000 * float(re.match(r"flash \S ([\d.]+) kB", text(tuner._panel.device.bars))[1])
        assert tuner._panel.trade_off.planned.x[0] == pytest.approx(
            axis_position("flash_bytes", planned[sparsity]), abs=3
        )
    assert tuner.runs == {}
    for sparsity, flash in planned.items():
        true = train(tuner, final_sparsity=sparsity).run.network.footprint()["flash_bytes"]
        assert flash == pytest.approx(true, rel=0.15)
    assert f"{true:,} bytes of flash" in tuner._panel.device.bars.value
    set_controls(tuner, start_step=20)
    assert tuner._state.planned_costs["flash_bytes"] == pytest.approx(true, rel=0.02)


@pytest.mark.slow
@pytest.mark.usefixtures("cut_from_the_original")
def test_fit_the_budget_adds_what_shrink_finds_and_keeps_it(make_tuner, wide, tmp_path, few_trials):
    tuner = make_tuner(wide, budget=BUDGET, directory=tmp_path)
    press(tuner, "fit")
    found, x = wb.shrink(wide, BUDGET, trials=3, progress=False), blobs().validation[0]
    rival = "narrow dense"
    for shown in (tuner, make_tuner(wide, budget=BUDGET, directory=tmp_path)):
        np.testing.assert_array_equal(shown.chosen.network.compact().predict(x), found.network.predict(x))
        assert shown.runs[rival].experiment.model.params == found.narrow.model.params
        assert shown.table.set_index("label")["fits"].to_dict() == {it: it != "dense" for it in shown.runs}
        assert rival in captions(shown)
        assert repr(found).splitlines()[-1] in text(shown._panel.status.remarks)
    exec(tuner.code().replace(".run(", ".run(progress=False"), names := {"data": blobs(), "network": found.best.model})
    assert_same_bits(names["run"], tuner.chosen)

    labels = list(tuner.runs)
    press(tuner, "repeat")
    assert "Repeat: It " in text(tuner._panel.status.remarks)
    press(tuner, "fit")
    assert list(tuner.runs) == labels
    assert_same_bits(train(tuner).run, wide.run(progress=False))  # It must not branch from another model.


def test_a_budget_that_nothing_meets_gets_a_plain_message(make_tuner, wide, few_trials):
    tuner = make_tuner(wide, budget=wb.Budget(flash_bytes=10))
    press(tuner, "fit")
    assert text(tuner._panel.status.notes).startswith("No model of these layers can meet the budget")


def test_export_writes_the_chosen_run_and_gives_its_int8_score(tuner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tuner._panel.buttons["export"].disabled
    quantized = train(tuner).run.network.quantize(blobs())
    train(tuner, final_sparsity=0.5)
    row(tuner, "run 1").label.value = "../mine"
    row(tuner, "../mine").choose.click()
    for folder in ("mine-c", "mine-c-2"):
        press(tuner, "export")
        for path in quantized.to_c("expected"):
            assert (tmp_path / folder / path.name).read_text() == path.read_text()
    accuracy = quantized.evaluate(*blobs().validation)["accuracy"]
    assert f"../mine, Export C: In int8 its accuracy is {accuracy:.2%}" in text(tuner._panel.status.remarks)


@pytest.mark.slow
def test_on_colab_each_button_has_answered_when_its_click_returns(
    colab, make_tuner, wide, tmp_path, monkeypatch, few_trials
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(studies, "SEARCH_TRIALS", 2)
    tuner, threads = make_tuner(wide, budget=BUDGET), set()
    for widget in (tuner._panel.status.headline, tuner._panel.status.remarks, tuner._panel.file_note):
        widget.observe(lambda _: threads.add(threading.current_thread()), "value")
    for name in ("find_best", "fit", "repeat", "export", "report"):
        assert not tuner._panel.buttons[name].disabled
        tuner._panel.buttons[name].click()
    assert threads == {threading.current_thread()}
    report = (tmp_path / "tuner-report.html").read_text(encoding="utf-8")
    assert all(f", {name}:" in report for name in ("Find the best", "Fit the budget", "Repeat", "Export C"))
    assert [path.name for path in tmp_path.glob("*-c/*.c")] == ["model.c"]
    row(tuner, "run 1").remove.click()
    row(tuner, "run 1").undo.click()
    assert tuner.chosen is tuner.runs["run 1"]


def test_every_figure_and_the_export_are_for_the_budgets_target(make_tuner, wide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    budget = wb.Budget(flash_bytes=20_000, milliseconds=0.25, target=BOARD)
    tuner = make_tuner(wide, budget=budget)
    device = tuner._panel.device
    assert (device.core.label, device.clock.value, device.limits["milliseconds"].value) == ("Cortex-M0+", "48", "0.25")
    network = train(tuner, final_sparsity=0.95).run.network
    footprint = network.footprint(target=BOARD).drop("arena_bytes")
    table = tuner.table.set_index("label")
    assert table.loc["run 1", footprint.index].to_dict() == footprint.to_dict()
    assert table["fits"].to_dict() == {"dense": False, "run 1": True}
    assert f"{1000 * footprint['milliseconds']:#.3g} µs" in text(row(tuner, "run 1").cells)
    chart = tuner._panel.trade_off
    ticks = {float(at): float(label) for at, label in chart.x_axis.tick_labels.items()}
    read = np.exp(np.interp([*chart.finals.x, chart.limit.x[0]], list(ticks), np.log(list(ticks.values()))))
    np.testing.assert_allclose(read, [*table["milliseconds"], 0.25], rtol=0.01)
    press(tuner, "export")
    for path in network.quantize(blobs()).to_c("expected", target=BOARD):
        assert (tmp_path / "run-1-c" / path.name).read_text() == path.read_text()
    files.save_chosen(tuner._state, "network", network=True)
    assert wb.load_network("network").footprint().equals(network.footprint(target=BOARD))


@pytest.mark.slow
def test_a_fit_keeps_its_kernels_and_is_outdated_on_another_core(make_tuner, wide, tmp_path, few_trials):
    budget = wb.Budget(flash_bytes=2400, target=BOARD)
    press(make_tuner(wide, budget=budget, directory=tmp_path), "fit")
    tuner = make_tuner(wide, budget=budget, directory=tmp_path)
    assert budget.fits(tuner.chosen.network)
    assert "on a Cortex-M0+ at 48 MHz with compact kernels." in text(tuner._panel.status.remarks)
    assert "target = wb.Target('cortex-m0plus', mhz=48, prefer='size')" in tuner.code()
    other = make_tuner(wide, budget=budget.replace(target=None), directory=tmp_path)
    assert all(label == "dense" or label.startswith("earlier") for label in other.runs)
    assert "found for a budget of 2,400 bytes of flash on a Cortex-M0+ at 48" in text(other._panel.status.remarks)


def test_the_verdicts_of_an_earlier_release_show_todays_footprint(make_tuner, wide, tmp_path):
    """The notes are as ce7cca6 wrote them."""
    run = wide.replace(pruning=wb.Pruning(wb.OneShot(10, 0.9))).run(progress=False)
    verdicts = {
        "Fit the budget": "The best model that fits is sparse: widths 64-32, 291 weights. It takes 2,222 of 9,000 "
        "bytes of flash, 333 bytes of RAM and 4,444 instructions.\nIn int8 its accuracy is 90.0%.",
        "Export C": "In int8 its accuracy is 90.00%, against 91.00% in float. It takes 2,222 bytes of flash, 333 "
        "bytes of RAM and 4,444 instructions.",
    }
    fit = {"limits": {"flash_bytes": 9000}, "scores": {}, "original": {}, "samples": "40 held-out samples"}
    notes = {"number": 1, "label": "best fit", "pinned": False, "verdicts": verdicts, "repeats": None, "fit": fit}
    folder = RunFolder(tmp_path, must_be_writable=True)
    folder.save(run, folder.new_family_name(family_key(wide)), {"tuner": notes, "found_for": family_key(wide)})
    tuner = make_tuner(wide, budget=wb.Budget(flash_bytes=9000), directory=tmp_path)
    shown = text(tuner._panel.status.remarks)
    assert list(tuner.runs) == ["best fit"]
    assert "4,444" not in shown
    assert shown.count(f"{run.network.footprint()['cycles']:,} cycles on a Cortex-M4.") == 2
    assert "In int8 its accuracy is 90.0%. An earlier release found it" in shown
    assert tuner._state.runs.chosen.verdicts == verdicts
