"""The files that the Tuner's buttons write, and the code that it shows for a device."""

from pathlib import Path

import pytest

import workbench as wb
from tests.views.tuner.helpers import assert_same_bits, blobs, press, small_experiment, text, train
from workbench import nn
from workbench._views.tuner.jobs import studies


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(tuner, name, button="save_network"):
    tuner._panel.path.value = name
    press(tuner, button)
    return text(tuner._panel.file_note)


@pytest.mark.parametrize(
    ("button", "name", "advice"),
    [
        ("save_run", "model.onnx", "press Save network"),
        ("save_run", "model.PT", "press Save network"),
        ("save_run", "report.html", "press Save report"),
        ("save_network", "model.h", "press Export C"),
        *(("save_network", name, ".safetensors or .onnx or .pt") for name in ("m.tflite", "m.h5", ".npz", "m.pkl.")),
    ],
)
def test_a_name_that_promises_another_format_is_refused(tuner, tmp_path, button, name, advice):
    train(tuner)
    assert advice in save(tuner, name, button)
    assert list(tmp_path.iterdir()) == []


def test_a_name_may_have_a_number_quotes_or_only_a_folder(tuner):
    run = train(tuner).run
    Path("kept").mkdir()
    for typed, name in {
        "at-0.8": "at-0.8",
        ' "a b.SafeTensors" ': "a b.SafeTensors",
        "kept": "kept/run-1.safetensors",
    }.items():
        save(tuner, typed, "save_run")
        assert_same_bits(wb.load_run(name), run)
    assert "must be in a folder that exists" in save(tuner, "missing/")


def test_a_network_is_saved_and_exported_in_the_panels_bits(tuner):
    network = train(tuner).run.network
    press(tuner, "export")
    in_int8 = text(tuner._panel.status.remarks)
    tuner._panel.device.bits.value = 4
    assert text(tuner._panel.status.remarks) == in_int8
    save(tuner, "network")
    assert wb.load_network("network").footprint().equals(network.footprint(bits=4))
    press(tuner, "library")
    expected = network.quantize(blobs(), bits=4).to_library("expected/run-1-library", "model")
    sources = [path.relative_to(expected) for path in expected.rglob("*") if path.is_file()]
    assert len(sources) > 2
    assert all(Path("run-1-library", name).read_bytes() == (expected / name).read_bytes() for name in sources)
    assert "Export library: In int4 its accuracy" in text(tuner._panel.status.remarks)


@pytest.mark.slow
@pytest.mark.usefixtures("cut_from_the_original")
def test_the_code_of_a_fitted_run_needs_only_the_data(make_tuner, monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setattr(studies, "FIT_TRIALS", 3)
    model = nn.Sequential([nn.Dense(64), nn.ReLU(), nn.Dense(3)])
    experiment = small_experiment(model=model, pruning=wb.Pruning(wb.Cubic(30, 70, 0.8), exclude=["dense_2"]))
    budget = wb.Budget(multiplies=150, target=wb.Target("cortex-m0plus", mhz=48))
    press(make_tuner(experiment, budget=budget, directory="runs"), "fit")
    tuner = make_tuner(experiment.replace(pruning=None), budget=wb.Budget(flash_bytes=9000), directory="runs")
    cut = [it for it in tuner._state.runs.entries if isinstance(it.run.experiment.model, wb.Network)]
    assert cut
    for entry in cut:
        tuner._state.choose(entry)
        exec(tuner.code(), names := {"data": blobs()})
        assert_same_bits(names["run"], entry.run)
        assert names["footprint"]["cycles"] == entry.metrics["cycles"]
