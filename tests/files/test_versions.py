"""A file is written in the oldest version that can hold it."""

import copy
import json

import pytest
from safetensors import safe_open

import workbench as wb
from tests import models
from tests.graphs import crossed, graph_from, network_of
from workbench import nn
from workbench._files import container, network
from workbench._ops.merge import Add


def version_of(saved, path):
    saved.save(path)
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["pruning-workbench"])["version"]


def test_whatever_containers_can_express_is_version_1(tmp_path):
    model, shape = models.resnet8()
    by_hand = graph_from((3,), ("wide", nn.Dense(3), "x"), ("sum", Add(), "wide", "x"))
    for saved in (model.build(shape), models.thinned(model.build(shape), 0.01).compact(), network_of(by_hand)):
        assert version_of(saved, tmp_path / "file") == 1
        assert wb.load_network(tmp_path / "file").summary().equals(saved.summary())


def test_another_graph_or_a_newer_op_is_version_2(tmp_path, monkeypatch):
    assert version_of(network_of(crossed()), tmp_path / "file") == 2
    monkeypatch.setattr(network, "_OPS_OF_VERSION_1", network._OPS_OF_VERSION_1 - {"Tanh"})
    assert version_of(nn.Sequential([nn.Tanh()]).build((3,)), tmp_path / "file") == 2


@pytest.mark.parametrize(
    "node",
    [
        None,
        ["b", {"type": "ReLU"}],
        [7, {"type": "ReLU"}, ["a"]],
        ["a", {"type": "ReLU"}, ["a"]],
        ["b", {"type": "ReLU"}, ["c"]],
        ["b", {"type": "ReLU"}, ["a", "a"]],
        ["b", {"type": "Input", "shape": [8, 8]}, []],
        ["b", {"type": "Residual", "layers": []}, ["a"]],
        ["b", {"type": "Weighted"}, ["a"]],
    ],
    ids=repr,
)
def test_a_damaged_list_of_nodes_is_refused(tmp_path, node):
    network_of(crossed()).save(path := tmp_path / "file")
    contents, arrays = copy.deepcopy(container.read(path, "network"))
    contents["nodes"][1] = node
    path.write_bytes(container.serialized("network", contents, arrays, version=2))
    with pytest.raises(ValueError, match="is corrupted"):
        wb.load_network(path)
