"""What pruning changed: `compare`, and the inputs that are still used."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests import graphs
from tests.training import tasks
from tests.training.tasks import LABELS, X, data_of, trained
from workbench import Buffer, nn
from workbench._graph.interpreter import interpret

TRUTH = np.array(["ok", "ok", "ok", "rare", "rare"])
SCORES = np.array([[2, 0], [1, 0], [0, 0.5], [0, 1], [0, 3]], np.float32)


def pair():
    """The second leans to "ok": it mends sample 2, and loses sample 3."""
    first = tasks.answering(SCORES, wb.Dataset(SCORES, TRUTH, validation=(SCORES, TRUTH)))
    second = first.copy()
    second.params["dense_1"][Buffer.BIAS][0] = 2
    second.params["dense_1"][Buffer.MASK][...] = np.eye(2, dtype=bool)
    return {"dense": first, "pruned": second}


def test_a_lost_class_shows_where_the_average_hides_it():
    result = wb.compare(pair(), SCORES, TRUTH, metrics=["worst_recall"])
    assert result.table.drop(columns="loss").to_dict("index") == {
        "dense": {"accuracy": 0.8, "worst_recall": 2 / 3, "alive": 4, "multiplies": 4},
        "pruned": {"accuracy": 0.8, "worst_recall": 0.5, "alive": 2, "multiplies": 2},
    }
    assert result.by_class.to_dict() == {"dense": {"ok": 2 / 3, "rare": 1}, "pruned": {"ok": 1, "rare": 0.5}}
    assert result.changed.to_dict("index") == {
        2: {"y": "ok", "dense": "rare", "pruned": "ok"},
        3: {"y": "rare", "dense": "rare", "pruned": "ok"},
    }
    assert repr(result).endswith("'pruned' changes 2 of 5 answers; recall falls most for 'rare', from 100.0% to 50.0%.")
    recall, changes = result.plot().axes
    assert [it.get_text() for it in recall.get_yticklabels()] == ["ok (3)", "rare (2)"]
    assert [bar.get_width() for bar in changes.patches] == [-1, 1]


def test_a_frames_rows_keep_their_index_and_labels_stay_text():
    networks = dict(zip(["y", "$\\bad{$"], pair().values(), strict=True))
    result = wb.compare(networks, pd.DataFrame(SCORES, index=list("abcde")), TRUTH)
    assert (list(result.changed.index), list(result.changed)) == (["c", "d"], ["y_2", *networks])
    assert result.plot()._repr_png_()


@pytest.mark.slow
@pytest.mark.parametrize("task", LABELS)
def test_float_quantized_and_untrained_networks_compare_on_every_task(task):
    network, (x, y) = trained(task, pruning=wb.Pruning(wb.OneShot(20, 0.5))).network, data_of(task).validation
    networks = {
        "pruned": network,
        "int8": network.quantize(X),
        "new": tasks.layers(tasks.WIDTHS[task]).build((6,)),
    }
    result = wb.compare(networks, x, y)
    for label in ("pruned", "int8"):
        np.testing.assert_array_equal(result.table.loc[label, ["loss", "accuracy"]], networks[label].evaluate(x, y))
    assert result.table["loss"].idxmax() == "new"
    assert result.table["alive"]["int8"] <= result.table["alive"]["pruned"] == result.table["alive"]["new"] / 2
    assert len(result.by_class) == (0 if network.classes is None else len(network.classes))
    assert (len(result.changed) > 10) == (network.classes is not None)
    assert result.plot()._repr_png_()
    assert len(wb.compare({"alone": network}, x, y).changed) == 0
    if task == "multilabel":
        sample = result.changed.index[0]
        assert result.changed["y"][sample] == tuple(np.flatnonzero(y[sample]))


def test_networks_without_classes_are_compared_by_their_outputs_positions():
    network, y = tasks.layers(3).build((6,)), np.arange(400) % 2
    result = wb.compare({"new": network}, X, y)
    assert result.table["accuracy"].item() == (network.predict(X).argmax(axis=1) == y).mean()
    assert result.by_class["new"].isna().tolist() == [False, False, True]
    assert result.plot()._repr_png_()


def test_what_cannot_be_compared_is_refused_by_name():
    network, y = trained("classes").network, LABELS["classes"]
    other = network.copy()
    other.classes = ["c", "b", "a"]
    for networks, error, message in (
        ([network], TypeError, "must be a dict"),
        ({}, ValueError, "at least one network"),
        ({"run": trained("classes")}, TypeError, r"networks\['run'\] must be a Network, such as run.network"),
        ({"a": network, "b": other}, ValueError, "must predict the same things in the same order"),
        ({"a": network, "b": tasks.layers(3).build((5,))}, ValueError, r"networks\['b'\]: x must hold"),
        ({"a": network, "b": tasks.layers(1).build((6,))}, ValueError, "lists 3 classes for 1 outputs"),
        ({"a": tasks.layers(3).build((6,))}, ValueError, "none of the networks has classes"),
    ):
        with pytest.raises(error, match=message):
            wb.compare(networks, X, y)


def moved_by(network):
    """The input channels whose change moves the output."""
    graph, rng = network._graph, np.random.default_rng(0)
    x, moved = rng.normal(size=(40, *graph.input_shape)), []
    for channel in range(x.shape[-1]):
        other = x.copy()
        other[..., channel] = 3 * rng.normal(size=x.shape[:-1])
        if not np.array_equal(*(interpret(graph, network.params, it) for it in (x, other))):
            moved.append(channel)
    return moved


MODELS = {
    "dense": [nn.Flatten(), nn.Dense(6), nn.Tanh(), nn.Dense(2)],
    "flatten by channel": [nn.AvgPool(2), nn.Flatten(channels_first=True), nn.Dense(4)],
    "groups": [nn.Conv(8, 1, groups=8), nn.BatchNorm(), nn.Conv(4, 1, groups=2), nn.Flatten(), nn.Dense(8)],
    "residual": [nn.Residual([nn.Conv(8, 1), nn.Tanh()]), nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(2)],
    "concat": [nn.Concat([[], [nn.Conv(3, 3, padding=1)]]), nn.Flatten(), nn.Dense(1)],
    "gate": [nn.Gate([nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(8), nn.Sigmoid()]), nn.Conv(2, 1)],
}


@pytest.mark.parametrize("name", MODELS)
def test_the_inputs_used_are_those_that_can_move_the_output(name):
    counts = set()
    for density in (0.04, 0.08, 0.15, 0.3, 1.0):
        network = graphs.network_of(nn.Sequential(MODELS[name]).build((4, 8))._graph, density)
        assert network.inputs_used() == moved_by(network)
        counts.add(len(network.inputs_used()))
    assert len(counts) > 2


def test_a_batch_norm_that_scales_to_nothing_cuts_a_path():
    network = nn.Sequential([nn.BatchNorm(), nn.Dense(2)]).build((3,))
    network.params["batch_norm_1"][Buffer.WEIGHTS][1] = 0
    assert network.inputs_used() == [0, 2]


def test_pruning_finds_the_columns_that_a_table_needs():
    frame = pd.DataFrame(X, columns=[*"abcdef"]).assign(line=np.where(X[:, 5] > 0, "east", "west")).drop(columns="f")
    data = wb.Dataset.from_frame(frame.assign(y=X[:, 1] + 2 * (X[:, 5] > 0)), "y")
    options = {"data": data, "model": tasks.layers(1), "steps": wb.Steps(20, batch_size=16)}
    assert trained("values", **options).network.inputs_used() == [*"abcde", "line"]
    pruning = wb.Pruning(wb.Cubic(100, 300, 0.9))
    assert trained("values", pruning=pruning, **options).network.inputs_used() == ["b", "line"]
