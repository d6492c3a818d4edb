"""Files written by earlier releases. Never write these fixtures again: a new format version adds its own."""

import json

import numpy as np
import pytest

import workbench as wb
from tests.training import cases
from workbench import optim

FIXTURES = cases.ROOT / "tests" / "files" / "fixtures"
EXPECTED = json.loads((FIXTURES / "expected-v1.json").read_text(encoding="utf-8"))


def test_a_version_1_network_opens_and_predicts_what_it_did():
    network = wb.load_network(FIXTURES / "network-v1.safetensors")
    x = cases.scrambled(2 * 12 * 12 * 2).reshape(2, 12, 12, 2)
    np.testing.assert_allclose(network.predict(x), EXPECTED["network_outputs"], atol=1e-5)
    assert network.sparsity == pytest.approx(EXPECTED["network_sparsity"])
    assert list(network.classes) == ["a", "b", "é"]


def test_a_version_1_run_opens():
    run = wb.load_run(FIXTURES / "run-v1.safetensors")
    assert (run.status, run.step, len(run.trace)) == ("stopped", 40, 40)
    assert run.experiment.optimizer == optim.AdamW(optim.Cosine(0.02, warmup_steps=3))
    assert run.experiment.pruning == wb.Pruning(wb.Cubic(15, 35, 0.9, frequency=4), allocation="erk")
    assert run.history["val_loss"].tolist() == EXPECTED["val_loss"][:3]


def test_a_version_1_run_resumes_to_where_it_did():
    with pytest.warns(UserWarning, match="kernels round differently"):
        run = wb.load_run(FIXTURES / "run-v1.safetensors", cases.signals()).resume(progress=False)
    np.testing.assert_allclose(run.history["val_loss"], EXPECTED["val_loss"], rtol=1e-4)
    np.testing.assert_allclose(run.trace["loss"][40:], EXPECTED["last_losses"], rtol=1e-4)


def test_a_version_2_network_opens_and_predicts_what_it_did():
    network = wb.load_network(FIXTURES / "network-v2.safetensors")
    expected = json.loads((FIXTURES / "expected-v2.json").read_text(encoding="utf-8"))
    np.testing.assert_allclose(network.predict(cases.scrambled(2 * 16).reshape(2, 8, 2)), expected, atol=1e-5)


def test_a_version_2_run_with_a_teacher_and_scaled_targets_resumes_to_where_it_did():
    x = cases.scrambled(60 * 6).reshape(60, 6)
    data = wb.Dataset(x, np.stack([1000 + 500 * x[:, 0], x[:, 1]], axis=1), scale_targets=True)
    run = wb.load_run(FIXTURES / "taught-run-v2.safetensors", data).resume(progress=False)
    np.testing.assert_allclose(run.history["val_mae"], [96.49594, 78.79628], rtol=1e-4)
