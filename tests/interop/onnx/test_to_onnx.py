import json
import sys

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.interop import cases
from workbench import nn
from workbench.interop import to_onnx

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "network.onnx"


def exported(network, path):
    to_onnx(network, path)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def assert_exports(network, input_shape, path):
    session = exported(network, path)
    for count in (1, 5):
        cases.assert_agrees(network, lambda x: session.run(["output"], {"input": x})[0], input_shape, count)


@pytest.mark.parametrize("state", cases.STATES)
@pytest.mark.parametrize("name", cases.MODELS)
def test_models(name, state, path):
    assert_exports(cases.network_in_state(name, state), cases.MODELS[name][1], path)


@pytest.mark.parametrize("name", cases.FLATTENS)
def test_flatten_order(name, path):
    assert_exports(cases.trained_looking(cases.FLATTENS[name], cases.FLATTEN_SHAPE), cases.FLATTEN_SHAPE, path)


@pytest.mark.parametrize("name", cases.CONVS)
def test_convolution_options(name, path):
    conv, input_shape = cases.CONVS[name]
    assert_exports(cases.trained_looking([conv], input_shape), input_shape, path)


HEAD = [nn.Flatten(), nn.BatchNorm(), nn.Dense(3)]


@pytest.mark.parametrize(
    ("layers", "widths"),
    [
        ([nn.BatchNorm(), nn.Sigmoid(), nn.Conv(9, 2, groups=9), nn.Conv(5, 1), *HEAD], [12, 12, 5]),
        ([nn.Residual([nn.Conv(14, 1), nn.Conv(9, 1)]), nn.MaxPool(2), *HEAD], [12, 16, 12]),
        ([nn.Residual([nn.Conv(9, 1)])], [9, 9]),
        ([nn.Conv(18, 1, groups=9), nn.Conv(2, 1)], [9, 18, 2]),
        ([nn.Conv(15, 1, groups=3), nn.Conv(2, 1)], [9, 15, 2]),
        ([nn.Conv(9, 1, groups=9), nn.Flatten(), nn.Residual([nn.Dense(108)]), nn.Dense(2)], [9, 9]),
        ([nn.Residual([nn.Conv(18, (1, 3)), nn.Flatten()], shortcut=[nn.Flatten()]), nn.Dense(2)], [9, 18]),
    ],
)
def test_channels_between_convolutions_are_rounded_up_where_that_changes_no_output(layers, widths, path):
    assert_exports(cases.trained_looking([nn.Conv(9, 1), *layers], (3, 4, 10)), (3, 4, 10), path)
    assert [tensor.dims[0] for tensor in onnx.load(path).graph.initializer if len(tensor.dims) == 4] == widths


@pytest.mark.slow
def test_pooling_options(path):
    overhanging = (nn.MaxPool(2, stride=4, padding=1, dilation=4, ceil_mode=True), (8, 3))
    for pool, input_shape in [overhanging, *cases.random_pools(150)]:
        assert_exports(nn.Sequential([pool]).build(input_shape), input_shape, path)


def test_pooling_in_the_blocked_layout_that_onnxruntime_uses_after_a_convolution(path):
    for pool, input_shape in cases.random_pools(100):
        if len(input_shape) == 3:
            assert_exports(cases.trained_looking([nn.Conv(32, 1), pool], input_shape), input_shape, path)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Dropout(0.5)],
        [nn.Dense(3), nn.Dropout(0.5)],
        [nn.Residual([nn.Dropout(0.5)])],
        [nn.Dense(3, name=name) for name in ("output", "input", "a", "a.weight", "größe <b>")],
    ],
)
def test_odd_ends_and_names(layers, path):
    assert_exports(cases.trained_looking(layers, (3,)), (3,), path)


def test_the_file_alone_is_enough_to_classify_raw_rows(path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(50, 9, 80), "colour": rng.choice(["red", "grün", "blue"], 80)})
    frame["kind"] = np.where((frame["size"] > 50) | (frame["colour"] == "red"), "ripe", "unripe")
    data = wb.Dataset.from_frame(frame, "kind")
    experiment = wb.Experiment(nn.Sequential([nn.Dense(2)]), data, steps=wb.Steps(2, batch_size=8))
    network = experiment.run(progress=False).network
    rows = [{"size": 61.5, "colour": "grün"}, {"size": None, "colour": "red"}, {"size": 30.0, "colour": None}]
    with pytest.warns(UserWarning, match="2 missing values"):
        expected = network.predict(pd.DataFrame(rows))

    session = exported(network, path)
    metadata = session.get_modelmeta().custom_metadata_map

    def encode(row, column, category, mean, scale, fill):
        cell = row[column]
        return ((fill if cell is None else cell if category is None else cell == category) - mean) / scale

    x = np.array([[encode(row, **entry) for entry in json.loads(metadata["input_encoding"])] for row in rows], "f4")
    np.testing.assert_allclose(session.run(None, {"input": x})[0], expected, atol=1e-4)
    assert json.loads(metadata["classes"]) == ["ripe", "unripe"]
    assert "(value - mean) / scale" in metadata["input"]


def test_the_metadata_of_an_image_network_gives_layout_and_scale(path):
    network = cases.trained_looking(*cases.MODELS["cnn2d"])
    session = exported(network, path)
    assert session.get_inputs()[0].shape == ["batch", 3, 9, 8]
    assert session.get_modelmeta().custom_metadata_map == {
        "input": "float32, (batch, 3, 9, 8), channels first. "
        "Divide uint8 data by 255; pass any other data as it was in training.",
        "output": "float32, (batch, 4).",
    }
    images = np.random.default_rng(0).integers(0, 256, (2, 9, 8, 3), np.uint8)
    outputs = session.run(None, {"input": cases.first(images) / np.float32(255)})[0]
    np.testing.assert_allclose(outputs, network.predict(images), atol=1e-4)


def test_compacting_shrinks_the_file(path):
    sizes = []
    for state in ("dense", "compacted"):
        to_onnx(cases.network_in_state("ds_cnn", state), path)
        sizes.append(path.stat().st_size)
    assert sizes[1] < 0.6 * sizes[0]


def test_a_failed_export_keeps_the_earlier_file(path):
    network = nn.Sequential([nn.Dense(2)]).build((3,))
    path.write_bytes(b"earlier")
    del network.params["dense_1"][wb.Buffer.MASK]
    with pytest.raises(ValueError, match=r"MASK of layer 'dense_1'.*missing"):
        to_onnx(network, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"earlier"]
    with pytest.raises(FileNotFoundError, match="folder that exists"):
        to_onnx(nn.Sequential([nn.ReLU()]).build((3,)), path.parent / "absent" / "network.onnx")


@pytest.mark.parametrize(
    ("function", "arguments", "extra"), [("to_onnx", 2, "onnx"), ("to_torch", 1, "torch"), ("from_torch", 2, "torch")]
)
def test_a_missing_extra_gives_the_install_command(function, arguments, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ImportError, match=rf'pip install .*"{extra}>='):
        getattr(wb.interop, function)(*[None] * arguments)
