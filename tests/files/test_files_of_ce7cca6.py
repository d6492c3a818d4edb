"""What commit ce7cca6 saved. Never write these fixtures again."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest

import workbench as wb
from tests.files import released_ce7cca6 as released
from tests.training import cases
from workbench._runs.folder import experiment_key

# One neuron is a large share of so small a model, and one run has large targets on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:.*unreachable", "ignore:The target has a mean")

FIXTURES = cases.ROOT / "tests" / "files" / "fixtures" / "ce7cca6"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))


def experiment_named(name):
    if name in ("imported", "on_pytorch"):
        pytest.importorskip("torch")
    return getattr(released, name)()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "saved")


@pytest.mark.parametrize("name", EXPECTED["keys"])
def test_an_experiment_keeps_its_key(name):
    assert experiment_key(experiment_named(name)) == EXPECTED["keys"][name]


@pytest.mark.parametrize("name", EXPECTED["outputs"])
def test_a_network_predicts_what_it_did_and_does_so_when_saved_again(name, folder):
    x = released.rows().drop(columns="result")[:6] if name.startswith("table") else released.pixels()[:6]
    for _ in range(2):
        network = wb.load_network(path := folder / f"{name}.safetensors")
        if name.endswith("int8"):  # An output is a whole number times the scale.
            np.testing.assert_array_equal(network.predict(x), EXPECTED["outputs"][name])
        else:
            np.testing.assert_allclose(network.predict(x), EXPECTED["outputs"][name], atol=1e-5)
        network.save(path)


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_stopped_run_opens_whole_and_resumes_onto_its_own_file(name, folder):
    experiment, path = experiment_named(name), folder / f"{name}-stopped.safetensors"
    model = experiment.model if name == "on_pytorch" else None
    run = wb.load_run(path, experiment.data, model=model)
    assert released.facts(run) == EXPECTED["runs"][name]
    with pytest.warns(UserWarning, match="kernels round differently") if name != "on_pytorch" else nullcontext():
        run.resume(progress=False, checkpoint=path)
    np.testing.assert_allclose(run.history["val_loss"], EXPECTED["resumed_val_loss"][name], rtol=1e-3)
    assert released.facts(wb.load_run(path, experiment.data, model=model)) == released.facts(run)
    assert not list(folder.glob("*.kept-*"))


def test_every_run_in_the_folder_of_a_study_opens_whole():
    assert {name: released.facts(wb.load_run(FIXTURES / name)) for name in EXPECTED["folders"]} == EXPECTED["folders"]


@pytest.mark.slow
def test_a_sweep_finds_all_its_runs_in_the_folder(folder):
    tally = released.sweep(folder / "sweep")._study.tally
    assert (tally._trained, tally.report.runs_done) == (0, len(contents(FIXTURES / "sweep")))
    assert contents(folder / "sweep") == contents(FIXTURES / "sweep")


@pytest.mark.slow
def test_shrink_finds_its_originals_in_the_folder_and_leaves_the_other_runs_whole(folder):
    pytest.importorskip("optuna")
    found = released.shrink(folder / "shrink")
    assert released.BUDGET.fits(found.network)
    saved, now = contents(FIXTURES / "shrink"), contents(folder / "shrink")
    assert saved.items() <= now.items()
    assert not [name for name in now.keys() - saved.keys() if name.startswith("original")]


def test_a_tuner_starts_with_its_runs_and_answers_with_them(folder):
    tuner = wb.Tuner(released.images(), directory=folder / "tuner")
    tuner.train()
    tuner.wait()
    tuner.close()
    assert {label: released.facts(run) for label, run in tuner.runs.items()} == EXPECTED["tuner"]
    assert tuner._state.runs.entries[-1].pinned
    assert contents(folder / "tuner") == contents(FIXTURES / "tuner")
