"""A safetensors file never gets a name that promises a format for deployment."""

import pytest

import workbench as wb
from workbench import nn


@pytest.fixture(scope="module")
def run():
    return wb.Experiment(nn.Sequential([nn.Dense(2)]), wb.datasets.breast_cancer(), steps=wb.Steps(5)).run(
        progress=False
    )


@pytest.mark.parametrize(
    ("name", "advice"), [("m.onnx", "to_onnx"), ("M.ONNX", "to_onnx"), ("m.tflite", "to_c"), ("m.h", "to_c")]
)
def test_the_name_of_another_format_is_refused_before_anything_is_trained_or_written(run, tmp_path, name, advice):
    reports = []

    def train(path):
        run.experiment.run(checkpoint=path, progress=reports.append)

    for save in (run.save, run.network.save, run.network.quantize(run.experiment.data).save, train):
        with pytest.raises(ValueError, match=f"writes a safetensors file.*{advice}"):
            save(tmp_path / name)
    assert reports == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["m", "m.pt", "m-0.95", "m.onnx.safetensors"])
def test_any_other_name_is_kept(run, tmp_path, name):
    run.network.save(tmp_path / name)
    assert wb.load_network(tmp_path / name).params == run.network.params
