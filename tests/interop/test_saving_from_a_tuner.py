"""The Tuner's "Save network" in other tools' formats."""

import numpy as np
import pytest

import workbench as wb
from tests.engines.torch import modules
from tests.engines.torch.modules import Sequences, Tied, seeded, torch
from tests.views.tuner.helpers import blobs, small_experiment, text, train
from workbench._views.tuner.jobs import files

pytestmark = pytest.mark.slow


@pytest.fixture
def trained_tuner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tuners = []

    def make(experiment):
        tuners.append(wb.Tuner(experiment))
        train(tuners[-1])
        return tuners[-1]

    yield make
    for tuner in tuners:
        tuner.close()


def save(tuner, name):
    files.save_chosen(tuner._state, name, network=True)
    return text(tuner._panel.file_note)


def test_a_network_is_saved_in_the_format_of_its_name(trained_tuner):
    onnxruntime = pytest.importorskip("onnxruntime")
    tuner = trained_tuner(small_experiment())
    x = blobs().validation[0]
    expected = tuner.chosen.network.predict(x)
    save(tuner, "model.ONNX")
    session = onnxruntime.InferenceSession("model.ONNX")
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: x})[0], expected, atol=1e-4)
    save(tuner, "model.pth")
    weights = torch.load("model.pth", weights_only=True)
    np.testing.assert_array_equal(weights["dense_2.bias"], tuner.chosen.network.params["dense_2"][wb.Buffer.BIAS])


@pytest.mark.filterwarnings("ignore:You are using `torch.load`", "ignore:Layer .mix. is held at its floor")
@pytest.mark.parametrize(
    ("kind", "data", "dtype"), [(Sequences, modules.signals, torch.float32), (Tied, modules.tokens, torch.int64)]
)
def test_a_modules_weights_load_as_the_note_says(trained_tuner, tmp_path, kind, data, dtype):
    safetensors = pytest.importorskip("safetensors")
    pytest.importorskip("safetensors.torch")
    tuner = trained_tuner(modules.experiment(modules.model_of(seeded(kind), input_dtype=dtype), data()))
    exec(tuner.code(), names := {"module": seeded(kind), "data": data()})
    assert modules.zeros(names["pruned"])
    for name in ("", "weights.safetensors", "weights"):
        module = seeded(kind, seed=1)
        advice = save(tuner, name).partition("your module with ")[2].removesuffix(".")
        exec(advice, {"module": module, "torch": torch, "safetensors": safetensors})
        assert modules.bits(module) == modules.bits(names["pruned"])
    assert "torch.onnx.export" in save(tuner, "model.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run-1-weights.pt", "weights", "weights.safetensors"]
