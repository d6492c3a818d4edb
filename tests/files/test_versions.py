"""A file is written in the current version, and has every field by the time that a codec reads it."""

import copy
import dataclasses
import json

import pytest
from safetensors import safe_open

import workbench as wb
from tests import models
from tests.graphs import crossed, graph_from, network_of
from workbench import nn
from workbench._files import container
from workbench._files.migrations import upgraded
from workbench._files.values import pruning_to_json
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


def test_every_argument_of_a_pruning_is_saved():
    pruning = wb.Pruning(wb.OneShot(0, 0.5))
    assert pruning_to_json(pruning).keys() == {field.name for field in dataclasses.fields(pruning)}


def test_a_later_field_is_left_out_at_its_default_and_comes_back_as_it_is_read(tmp_path):
    model = nn.Sequential([nn.Dropout(0.1, channels=True), nn.Flatten(), nn.Dense(2)])
    model.build((4, 3)).save(path := tmp_path / "file")
    stored, _ = container.read(path, "network")
    dropout, flatten, _ = stored["model"]["layers"]
    assert dropout["channels"] is True
    assert "channels_first" not in flatten
    assert upgraded("network", stored)["model"]["layers"][:2] == [dropout, flatten | {"channels_first": False}]
