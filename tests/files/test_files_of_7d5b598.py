"""What commit 7d5b598 saved. Never write these fixtures again."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import workbench as wb
from tests.files import released_7d5b598
from tests.training import cases
from workbench._runs.experiment import record_of
from workbench._runs.folder import experiment_key

pytestmark = pytest.mark.filterwarnings("ignore:.*unreachable")  # One neuron of so small a model is 11% of it.

FIXTURES = cases.ROOT / "tests" / "files" / "fixtures" / "7d5b598"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))
CHANNEL_KEY = "d5ae6de4f7df3c042974cceb2991e9ceda1b85871e4aac6092aacd9e929020be"  # with the rule's number in it


def facts(run):
    losses = run.history["val_loss"].tolist()
    return {"status": run.status, "step": run.step, "val_loss": losses, "bits": released_7d5b598.digest(run.network)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "saved")


def test_experiments_keep_their_keys_unless_they_prune_by_channel():
    keys = {name: experiment_key(experiment) for name, experiment in released_7d5b598.keyed_experiments().items()}
    assert keys.keys() == EXPECTED["keys"].keys()
    assert [name for name in keys if keys[name] != EXPECTED["keys"][name]] == ["channels"]
    assert keys["channels"] == CHANNEL_KEY


def test_a_network_predicts_what_it_did():
    network = wb.load_network(FIXTURES / "network.safetensors")
    outputs = network.predict(cases.signals().validation[0][:2])
    np.testing.assert_allclose(outputs, EXPECTED["network_outputs"], atol=1e-5)


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_stopped_run_opens_whole(name):
    assert facts(wb.load_run(FIXTURES / f"{name}.safetensors")) == EXPECTED["runs"][name]


def test_a_stopped_run_resumes_to_where_it_did():
    run = wb.load_run(FIXTURES / "stopped.safetensors", cases.signals())
    assert run.branch(None, progress=False).reused_steps == 0  # Its sparse layers were rounded differently.
    with pytest.warns(UserWarning, match="kernels round differently"):
        run.resume(progress=False)
    np.testing.assert_allclose(run.history["val_loss"], EXPECTED["resumed_val_loss"], rtol=1e-4)


def test_every_run_in_a_sweeps_folder_opens_whole():
    runs = [wb.load_run(path) for path in (FIXTURES / "sweep").iterdir()]
    assert {f"{record_of(run).notes['label']} {run.experiment.seed}": facts(run) for run in runs} == EXPECTED["sweep"]


def test_a_sweep_finds_its_runs_in_the_folder(folder):
    variants = {label: released_7d5b598.VARIANTS[label] for label in ("dense", "weights")}
    sweep = wb.sweep(released_7d5b598.small(), variants, seeds=2, directory=folder / "sweep", progress=False)
    assert sweep._study.tally._trained == 0
    assert all(facts(run) == EXPECTED["sweep"][f"{label} {seed}"] for (label, seed), run in sweep.runs.items())
    assert contents(folder / "sweep") == contents(FIXTURES / "sweep")


@pytest.fixture
def tuner(folder):
    tuner = wb.Tuner(
        released_7d5b598.small().replace(pruning=released_7d5b598.VARIANTS["channels"]), directory=folder / "tuner"
    )
    yield tuner
    tuner.close()


def test_a_tuner_starts_with_its_runs_labels_pins_and_repeats(tuner):
    assert {label: facts(run) for label, run in tuner.runs.items()} == EXPECTED["tuner"]
    _, by_weights, by_channels = tuner._state.runs.entries
    assert (by_weights.pinned, by_channels.pinned) == (True, False)
    assert dataclasses.asdict(by_weights.repeats) == EXPECTED["repeats"] | {"other_bands": {}}


def test_a_sweep_trains_channel_runs_again_and_leaves_the_old_files(folder):
    for trained in (2, 0):
        sweep = wb.sweep(
            released_7d5b598.small(), released_7d5b598.VARIANTS, seeds=2, directory=folder / "sweep", progress=False
        )
        assert sweep._study.tally._trained == trained
    assert cases.result(sweep.runs["channels", 0]) == cases.result(fresh_channel_run())
    assert contents(folder / "sweep").items() > contents(FIXTURES / "sweep").items()


def fresh_channel_run():
    return released_7d5b598.small().replace(pruning=released_7d5b598.VARIANTS["channels"]).run(progress=False)


@pytest.mark.slow
def test_a_tuner_keeps_an_old_channel_run_but_does_not_answer_with_it(tuner, folder):
    assert "the result will differ" in tuner.code()
    tuner.train()
    tuner.wait()
    assert cases.result(tuner.runs["run 3"]) == cases.result(fresh_channel_run())
    tuner._state.toggle_pin(tuner._state.runs.entries[2])  # which writes its file again
    later = wb.Tuner(tuner.experiment, directory=folder / "tuner")
    later.close()
    assert [entry.is_repeatable for entry in later._state.runs.entries] == [True, True, False, True]
    assert facts(later.runs["by channels"]) == EXPECTED["tuner"]["by channels"]


@pytest.mark.parametrize(("name", "reused"), [("channels-stopped", 0), ("channels-uncut", 12)])
def test_a_branch_takes_no_step_that_the_old_rule_cut(name, reused):
    run = wb.load_run(FIXTURES / f"{name}.safetensors", cases.signals())
    branch = run.branch(released_7d5b598.VARIANTS["channels"], progress=False)
    assert branch.reused_steps == reused
    assert reused or cases.result(branch) == cases.result(fresh_channel_run())


def test_an_old_channel_run_resumes_with_a_warning_and_stays_marked(tmp_path):
    run = wb.load_run(FIXTURES / "channels-stopped.safetensors", cases.signals())
    with pytest.warns(UserWarning, match="chose channels by another rule"):
        run.resume(progress=False, checkpoint=tmp_path / "run")
    assert run.status == "finished"
    loaded = wb.load_run(tmp_path / "run", cases.signals())
    assert loaded.branch(released_7d5b598.VARIANTS["channels"], progress=False).reused_steps == 0


def test_a_run_that_was_rounded_differently_lends_no_steps_to_a_branch(tmp_path):
    old, fresh = wb.load_run(FIXTURES / "pooling-stopped.safetensors", cases.signals()), released_7d5b598.pooling()
    branch = old.branch(None, progress=False)
    assert (old.step, branch.reused_steps) == (12, 0)
    assert cases.result(branch) == cases.result(fresh.run(progress=False))
    with pytest.warns(UserWarning, match="kernels round differently"):
        old.resume(progress=False, until_step=24, checkpoint=tmp_path / "mixed")
    np.testing.assert_allclose(old.history["val_loss"], branch.history["val_loss"][:2], rtol=1e-3)
    fresh.run(progress=False, until_step=24, checkpoint=tmp_path / "new")
    for name, reused in (("mixed", 0), ("new", 24)):
        assert wb.load_run(tmp_path / name, cases.signals()).branch(None, progress=False).reused_steps == reused
