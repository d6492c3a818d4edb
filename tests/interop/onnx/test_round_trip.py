"""A network that goes to ONNX and back still knows how its inputs are read, and the file tells no more than that."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench import Buffer, nn

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

RNG = np.random.default_rng(0)
NAMES = ["Alma Invented", "Boris Madeup", "Cleo Fictional"]
ROWS = pd.DataFrame(
    {"who": RNG.choice(NAMES, 200), "pulse": RNG.normal(70, 10, 200), "ward": RNG.choice(["east", "west"], 200)}
)
STATE = np.where(ROWS["pulse"] > 78, "high", "low")


def trained(data):
    model = nn.Sequential([nn.Dense(4), nn.Tanh(), nn.Dense(2)])
    return wb.Experiment(model, data, steps=wb.Steps(1, batch_size=32)).run(progress=False).network


def round_trip(network, path):
    wb.interop.to_onnx(network, path)
    return wb.interop.from_onnx(path)


def test_a_table_network_keeps_its_encoder_and_its_positive_class(tmp_path):
    network = trained(wb.Dataset.from_frame(ROWS.assign(state=STATE), "state"))
    again = round_trip(network, tmp_path / "model.onnx")
    assert again.encoder == network.encoder
    scores = [it.evaluate(ROWS, STATE, metrics=["average_precision"]) for it in (network, again)]
    np.testing.assert_allclose(*scores, rtol=1e-5)


def test_the_encoder_survives_a_tool_that_names_itself_as_the_producer(tmp_path):
    network = trained(wb.Dataset.from_frame(ROWS.assign(state=STATE), "state"))
    wb.interop.to_onnx(network, path := tmp_path / "model.onnx")
    model = onnx.load(path)
    model.producer_name = "a simplifier"
    onnx.save(model, path)
    assert wb.interop.from_onnx(path).encoder == network.encoder


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_whole_numbers_are_read_as_before(dtype, tmp_path):
    x = RNG.integers(0, 256, (100, 3))
    network = trained(wb.Dataset(x.astype(dtype), x[:, 0] > 99))
    again = round_trip(network, tmp_path / "model.onnx")
    for given in (x, x.astype(np.uint8)):
        np.testing.assert_allclose(again.predict(given), network.predict(x.astype(dtype)), atol=1e-5)


@pytest.mark.parametrize("quantizes", [False, True])
def test_the_categories_of_an_unused_column_are_not_in_the_file(quantizes, tmp_path):
    network = trained(data := wb.Dataset.from_frame(ROWS.assign(state=STATE), "state"))
    network.params["dense_1"][Buffer.MASK][:, :3] = False
    wb.interop.to_onnx(network.quantize(data) if quantizes else network, path := tmp_path / "model.onnx")
    assert [name for name in [*NAMES, "east"] if name.encode() in path.read_bytes()] == ["east"]
    if not quantizes:
        np.testing.assert_allclose(wb.interop.from_onnx(path).predict(ROWS), network.predict(ROWS), atol=1e-5)
