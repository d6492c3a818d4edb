"""Choosing the core, the clock rate, the bits and the budget in the panel, and the bars that follow them."""

import math
import re

import pytest

import workbench as wb
from tests.views.tuner.helpers import blobs, press, row, set_controls, set_device, small_experiment, text, train
from workbench import nn
from workbench._views.tuner.jobs import studies

BOARD = wb.Target("cortex-m0plus", mhz=48)


@pytest.fixture
def tuner(make_tuner):
    model = nn.Sequential([nn.Dense(64), nn.ReLU(), nn.Dense(32), nn.ReLU(), nn.Dense(3)])
    return make_tuner(small_experiment(model=model))


def bars(tuner):
    """Each bar's class, its length as a share of its track, and its figure."""
    found = re.findall(r'wb-gauge (\S+)".*?<span>(\w+)<.*?width: ([\d.]+)%.*?<b>(.*?)<', tuner._panel.device.bars.value)
    return {name: (kind, float(width) / 100, figure) for kind, name, width, figure in found}


def heading(tuner):
    return text(tuner._panel.device.heading)


def assert_the_code_reproduces_the_row(tuner):
    """Run the code as the panel shows it."""
    assert text(tuner._panel.code) == " ".join(tuner.code().split())
    exec(tuner.code(), names := {"data": blobs()})
    shown = tuner.table.set_index("label").loc[tuner._state.runs.chosen.label]
    footprint = names["footprint"].drop("arena_bytes")
    assert footprint.to_dict() == shown[footprint.index].to_dict()
    assert names["run"].network.params == tuner.chosen.network.params
    assert names["budget"].fits(names["run"].network.quantize(blobs(), bits=names["bits"])) == shown["fits"]


@pytest.mark.slow
def test_the_code_and_the_library_are_for_the_device_in_the_panel(tuner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = train(tuner, final_sparsity=0.5).run.network
    set_device(tuner, core=BOARD.core, mhz="48", bits=4, flash_bytes="4")
    assert_the_code_reproduces_the_row(tuner)
    press(tuner, "library")
    expected = network.quantize(blobs(), bits=4).to_library(tmp_path / "expected", "model", target=BOARD)
    files = [path.relative_to(expected) for path in expected.rglob("*") if path.is_file()]
    assert len(files) > 3
    assert all((tmp_path / "run-1-library" / path).read_text() == (expected / path).read_text() for path in files)


@pytest.mark.parametrize("bits", [8, 4])
def test_runs_before_and_after_a_change_are_counted_on_the_new_device(tuner, bits):
    train(tuner, final_sparsity=0.5)
    row(tuner, "run 1").remove.click()
    set_device(tuner, core=BOARD.core, mhz="48", bits=bits)
    row(tuner, "run 1").undo.click()
    train(tuner, final_sparsity=0.9)
    table = tuner.table.set_index("label")
    assert len(table) == 3
    for label, run in tuner.runs.items():
        footprint = run.network.footprint(target=BOARD, bits=bits).drop("arena_bytes")
        assert table.loc[label, footprint.index].to_dict() == footprint.to_dict()
        assert f"{footprint['flash_bytes'] / 1000:.2f} kB" in text(row(tuner, label).cells)
    assert text(tuner._panel.table.titles).endswith("flash RAM time")
    assert ("not 4 bits" in text(tuner._panel.trade_off.hint)) == (bits == 4)


def test_a_typed_budget_is_the_same_as_a_given_one(tuner, make_tuner):
    budget = wb.Budget(flash_bytes=2410, ram_bytes=1200, milliseconds=0.25, target=BOARD)
    given = make_tuner(tuner.experiment, budget=budget)
    train(given)
    train(tuner)
    press(tuner, "fit")
    assert "Type a limit" in text(tuner._panel.status.notes)
    set_device(tuner, core=BOARD.core, mhz="48 MHz", flash_bytes="2.41", ram_bytes=" 1.2kb", milliseconds=".25")
    assert tuner._state.objective == given._state.objective
    assert tuner.table.equals(given.table)
    assert bars(tuner) == bars(given)
    assert tuner._panel.trade_off.x_menu.value == "milliseconds"
    assert given._panel.device.limits["flash_bytes"].value == "2.41"


def test_a_bar_is_the_chosen_runs_share_of_the_limit_or_else_of_the_baseline(tuner):
    sparse = train(tuner, final_sparsity=0.95).run.network.footprint()
    dense = tuner.runs["dense"].network.footprint()
    set_device(tuner, flash_bytes="3")
    assert heading(tuner) == "run 1 is within the budget"
    assert bars(tuner)["flash"][:2] == ("wb-fits", pytest.approx(0.8 * sparse["flash_bytes"] / 3000, abs=1e-3))
    assert bars(tuner)["cycles"][:2] == ("wb-unlimited", pytest.approx(sparse["cycles"] / dense["cycles"], abs=1e-3))
    shares = re.findall(r"<small>(\d+)% of dense<", tuner._panel.device.bars.value)
    assert list(map(int, shares)) == [math.ceil(100 * sparse[it] / dense[it]) for it in ("ram_bytes", "cycles")]
    row(tuner, "dense").choose.click()
    assert heading(tuner) == "dense is over the budget"
    assert bars(tuner)["flash"] == ("wb-over", 1, f"{dense['flash_bytes'] / 1000:.2f} kB")


def test_a_forecast_says_so_and_gives_way_to_the_run_that_is_chosen(tuner):
    set_device(tuner, flash_bytes="3")
    train(tuner, final_sparsity=0.95)
    set_controls(tuner, final_sparsity=0.1)
    assert heading(tuner) == "Forecast for the sliders: likely over the budget"
    assert all(figure.startswith("\N{ALMOST EQUAL TO}") for *_, figure in bars(tuner).values())
    row(tuner, "run 1").choose.click()
    assert heading(tuner) == "run 1 is within the budget"
    assert "\N{ALMOST EQUAL TO}" not in tuner._panel.device.bars.value
    assert tuner._panel.trade_off.planned.x.size == 0


def test_without_a_clock_rate_the_limit_on_time_waits_and_cycles_take_its_place(tuner):
    train(tuner)
    set_device(tuner, mhz="48", milliseconds="2")
    tuner._panel.table.order.value = "time"
    set_device(tuner, mhz="")
    assert (list(bars(tuner)), tuner._state.objective.budget) == (["flash", "RAM", "cycles"], None)
    assert (tuner._panel.table.order.value, tuner._panel.trade_off.x_menu.value) == ("newest", "sparsity")
    assert "milliseconds" not in tuner.table
    set_device(tuner, mhz="64")
    assert tuner._state.objective.budget == wb.Budget(milliseconds=2, target=wb.Target(mhz=64))


@pytest.mark.parametrize(
    ("name", "typed", "message"),
    [
        *(("flash_bytes", it, "number of kB above 0") for it in ("<b>", "0", "-3", "1,5", "nan", "2 MB", "0.0001")),
        ("mhz", "64000000", "for 64 MHz write 64"),
    ],
)
def test_a_bad_figure_is_refused_and_changes_nothing(tuner, name, typed, message):
    set_device(tuner, flash_bytes="1,024", mhz="64")
    set_device(tuner, **{name: typed})
    assert message in text(tuner._panel.device.error)
    assert "<b>" not in tuner._panel.device.error.value
    assert tuner._state.objective.budget == wb.Budget(flash_bytes=1_024_000, target=wb.Target(mhz=64))
    set_device(tuner, **{name: ""})
    assert tuner._panel.device.error.value == ""


@pytest.mark.slow
def test_a_fit_is_shown_as_fitting_keeps_its_bits_and_follows_the_budget(tuner, monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setattr(studies, "FIT_TRIALS", 3)
    set_device(tuner, core=BOARD.core, mhz="48", bits=4, flash_bytes="2.4")
    train(tuner, final_sparsity=0.1)
    assert heading(tuner) == "run 1 is over the budget"
    press(tuner, "fit")
    label = tuner._state.runs.chosen.label
    flash = bars(tuner)["flash"]
    assert heading(tuner) == f"{label} is within the budget"
    assert tuner.chosen.network.footprint().equals(tuner.chosen.network.footprint(bits=4))
    assert "in int4, on" in text(row(tuner, label).cells)

    set_device(tuner, bits=8)
    assert (bars(tuner)["flash"], tuner._state.runs.chosen.label[:7]) == (flash, "earlier")
    set_device(tuner, bits="auto", flash_bytes="0.5")
    set_device(tuner, core="cortex-m4", mhz="64")
    assert_the_code_reproduces_the_row(tuner)
    assert re.fullmatch(r"earlier \w+ is over the budget", heading(tuner))
    set_device(tuner, core=BOARD.core, mhz="48", flash_bytes="2.4")
    assert heading(tuner) == f"{label} is within the budget"


def test_an_original_that_fits_is_not_said_to_differ_from_itself(tuner):
    set_device(tuner, flash_bytes="100")
    press(tuner, "fit")
    assert tuner.table.set_index("label").loc["narrow dense", "vs_dense"] == 0
    assert "The original fits already" in text(tuner._panel.status.remarks)
    assert "The original has" not in text(tuner._panel.status.remarks)
