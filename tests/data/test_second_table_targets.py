"""A network goes on from what it has learnt when a second table lists its targets in another order."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench import nn, optim


def train(model, data, superbatches, rate):
    steps = wb.Steps(superbatches, batch_size=32)
    return wb.Experiment(model, data, steps=steps, optimizer=optim.AdamW(rate)).run(progress=False)


@pytest.mark.parametrize("through_onnx", [False, True])
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_targets_are_matched_by_name(task, through_onnx, tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).normal(50, 10, (400, 2)), columns=["a", "b"])
    frame = (
        rows.assign(p=100 * rows.a, q=rows.b / 1000)
        if task == "regression"
        else rows.assign(p=rows.a > 55, q=rows.b > 50)
    )
    first, second = (wb.Dataset.from_frame(frame, names, task=task) for names in (["p", "q"], ["q", "p"]))
    network = train(nn.Sequential([nn.Dense(8), nn.ReLU(), nn.Dense(2)]), first, 10, 1e-2).network
    if through_onnx:
        pytest.importorskip("onnxruntime")
        wb.interop.to_onnx(network, tmp_path / "model.onnx")
        network = wb.interop.from_onnx(tmp_path / "model.onnx")

    run = train(network, second, 1, 1e-6)
    before, after = network.predict(rows), run.network.predict(rows)
    assert (np.abs(after - before).max(axis=0) < 0.01 * before.std(axis=0)).all()
    assert task == "multilabel" or run.history["val_loss"].iloc[-1] < 0.1
    assert task == "regression" or run.history["val_accuracy"].iloc[-1] > 0.9
    run.save(tmp_path / "run.safetensors")
    np.testing.assert_array_equal(wb.load_run(tmp_path / "run.safetensors", second).network.predict(rows), after)


def test_an_imported_softmax_survives_onnx(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(dim=1))
    x = np.random.default_rng(0).normal(0, 3, (200, 4)).astype(np.float32)
    shares = module(torch.from_numpy(x)).detach().numpy()
    wb.interop.to_onnx(wb.interop.from_torch(module, (4,)), tmp_path / "model.onnx")
    run = train(wb.interop.from_onnx(tmp_path / "model.onnx"), wb.Dataset(x, shares, task="regression"), 1, 1e-7)
    np.testing.assert_allclose(run.network.predict(x), shares, atol=1e-4)
