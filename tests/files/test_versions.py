"""A file is written in the current version."""

import copy
import json

import pytest
from safetensors import safe_open

import workbench as wb
from tests import models
from tests.graphs import crossed, graph_from, network_of
from workbench import nn
from workbench._files import container
from workbench._ops.merge import Add


def version_of(saved, path):
    saved.save(path)
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["pruning-workbench"])["version"]


def test_nested_layers_and_other_graphs_are_saved_in_the_current_version(tmp_path):
    model, shape = models.resnet8()
    by_hand = graph_from((3,), ("wide", nn.Dense(3), "x"), ("sum", Add(), "wide", "x"))
    thinned = models.thinned(model.build(shape), 0.01).compact()
    for saved in (model.build(shape), thinned, network_of(by_hand), network_of(crossed())):
        assert version_of(saved, tmp_path / "file") == 3
        assert wb.load_network(tmp_path / "file").summary().equals(saved.summary())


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
