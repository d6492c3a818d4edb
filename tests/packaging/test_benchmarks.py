"""The benchmarks compare like with like. Nothing here is timed."""

import importlib
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import report
from benchmarks.__main__ import SECTIONS
from benchmarks.contest import alternate
from benchmarks.jobs import CNN, MLP, job_data, train
from benchmarks.peers import common
from tests import models


@pytest.mark.parametrize("job", [MLP, CNN, replace(MLP, frequency=1)], ids=["MLP", "CNN", "every step"])
def test_the_peers_cut_when_and_as_far_as_we_do(job):
    cuts = replace(job, quick=True).experiment().preview().cuts
    assert list(job.cuts()) == list(cuts["step"])
    np.testing.assert_allclose(list(job.cuts().values()), cuts["sparsity"], atol=1e-5)


def test_the_peers_threshold_counts_what_is_already_pruned():
    weights = [np.array([0.0, -9.0, 0.5]), np.array([[0.0, 2.0, -1.0]])]
    assert [common.magnitude_threshold(weights, pruned / 6) for pruned in (1, 2, 3, 4, 5)] == [0, 0, 0.5, 1, 2]


@pytest.mark.parametrize("make", [models.lenet, models.small_cnn, models.ds_cnn, models.resnet8])
def test_pytorch_is_given_a_model_of_the_same_size(make):
    torch = pytest.importorskip("torch")
    from benchmarks.peers.torch_models import torch_model

    model, shape = make()
    module = torch_model(model.layers, shape)
    multiplies = []
    for part in module.modules():
        if isinstance(part, torch.nn.Linear | torch.nn.Conv2d):
            part.register_forward_hook(lambda part, _, y: multiplies.append(part.weight[0].numel() * y[0].numel()))
    module(torch.zeros(2, *shape).movedim(-1, 1))
    assert multiplies == [count for count in model.build(shape).summary()["multiplies"] if count > 0]


@pytest.mark.slow
def test_pytorch_and_we_end_a_short_job_alike(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Its threads spin, which crawls on a busy machine.
    job = replace(MLP.with_batches(30), sparsity=0.8, frequency=10, quick=True)
    ours, ((theirs,),) = train(job, job_data(True), 0), alternate([("PyTorch", job)])
    assert (ours.sparsity, theirs.sparsity) == pytest.approx((0.8, 0.8), abs=1e-4)
    assert ours.accuracy == pytest.approx(theirs.accuracy, abs=0.02)


def test_a_figure_is_judged_against_its_target(capsys, monkeypatch):
    monkeypatch.setattr(report, "verdicts", [])
    report.figure("fast", 5.0, "x", at_least=5)
    report.figure("slow", 4.999, "x", at_least=5)
    report.figure("high", 3.0, at_least=1, at_most=2)
    report.figure("unknown", float("nan"), at_most=2)
    report.figure("no target", 1.0)
    assert report.verdicts == [("fast", True), ("slow", False), ("high", False), ("unknown", False)]
    assert capsys.readouterr().out.count("MISSED") == 3


@pytest.mark.parametrize("name", SECTIONS)
def test_every_section_exists(name):
    module, function, _ = SECTIONS[name]
    if module == "modules":
        pytest.importorskip("torch")
    assert callable(getattr(importlib.import_module(f"benchmarks.{module}"), function))
