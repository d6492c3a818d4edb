import json
import pickle

import pytest

import workbench as wb
from tests.models import lenet
from tests.pruning.helpers import Bench
from workbench import nn
from workbench._files.values import pruning_from_json, pruning_to_json
from workbench._pruning.criteria import MissingCriterion

SHOT = wb.OneShot(0, 0.5)
PRUNINGS = [
    wb.Pruning(wb.Cubic(0, 9, 0.9)),
    wb.Pruning(wb.Linear(0, 9, 0.9, frequency=2), criterion="lamp", allocation="erk", min_density=0.1),
    wb.Pruning(wb.Polynomial(0, 9, 0.9, power=2), pattern=wb.Block(4, 2), exclude=["b", "a"]),
    wb.Pruning(wb.Iterative(0, 9, 0.9, rounds=3), pattern="channel", allocation={"b": 2, "a": 0.5}),
    wb.Pruning(wb.Piecewise({1: 0.2, 10: 0.5}), pattern=wb.NM(1, 4)),
    wb.Pruning(SHOT, exclude="dense_1"),
]


@pytest.mark.parametrize("pruning", PRUNINGS, ids=repr)
def test_pruning_is_a_value_that_survives_repr_pickle_and_json(pruning):
    names = ["Pruning", "Cubic", "Linear", "Polynomial", "Iterative", "Piecewise", "OneShot", "Block", "NM"]
    copies = {
        eval(repr(pruning), {name: getattr(wb, name) for name in names}),
        pickle.loads(pickle.dumps(pruning)),
        pruning_from_json(json.loads(json.dumps(pruning_to_json(pruning)))),
    }
    assert copies == {pruning}
    assert pruning.replace(min_density=0.3) != pruning


SAVED = {
    "schedule": {"type": "Piecewise", "points": [[1, 0.2], [10, 0.5]]},
    "criterion": {"function": "mine"},
    "allocation": {"a": 2.0},
    "pattern": {"type": "Block", "rows": 4, "cols": 1},
    "exclude": ["b"],
    "min_density": 0.1,
    "multiple_of": 1,
    "regrow": None,
}


def test_a_users_function_is_saved_by_name_and_given_again():
    def mine(layer):
        return layer.weights

    pruning = wb.Pruning(
        wb.Piecewise({1: 0.2, 10: 0.5}),
        criterion=mine,
        allocation={"a": 2},
        pattern=wb.Block(4, 1),
        exclude=["b"],
        min_density=0.1,
    )
    assert pruning_to_json(pruning) == SAVED == pruning_to_json(pruning_from_json(SAVED))
    assert pruning_from_json(SAVED).replace(criterion=mine) == pruning
    with pytest.raises(ValueError, match="give it to load_run as criterion="):
        Bench.of([1, 2]).prune(0.5, criterion=MissingCriterion("mine"))


@pytest.mark.parametrize("key", SAVED)
@pytest.mark.parametrize("damage", [None, 7, [[1]], {"type": "Other"}, {"type": []}, 10**400])
def test_damaged_settings_are_refused(key, damage):
    if key == "exclude" and isinstance(damage, dict):
        damage = [damage]
    if key == "regrow" and damage is None:  # None is a valid value for it.
        damage = [damage]
    with pytest.raises(ValueError, match="saved pruning settings"):
        pruning_from_json(SAVED | {key: damage})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"criterion": "l1"}, ValueError, "'magnitude', 'lamp', 'taylor', 'wanda', 'random', or a function"),
        ({"criterion": None}, TypeError, r"criterion \(None\)"),
        ({"allocation": "local"}, ValueError, "'global', 'uniform', 'erk', or a dict"),
        ({"pattern": "2:4"}, ValueError, "'unstructured', 'channel', or a Block"),
        ({"pattern": wb.NM}, TypeError, r"NM\(keep, of\)"),
        ({"exclude": [0]}, TypeError, "exclude must hold layer names"),
        ({"min_density": 5}, ValueError, "write 0.05"),
        ({"allocation": {"dense_1": 0}}, ValueError, r"allocation\['dense_1'\] \(0\) must be greater than 0"),
        ({"allocation": {"dense_1": 2}, "exclude": ["dense_1"]}, ValueError, "which exclude leaves unpruned"),
        ({"pattern": wb.NM(), "allocation": "erk"}, ValueError, "no meaning .* same density"),
        ({"pattern": wb.NM(), "allocation": {"dense_1": 2}}, ValueError, "no meaning .* same density"),
        ({"exclude": ["dense_9"]}, ValueError, "'dense_9'.*'dense_1', 'dense_2', 'dense_3'"),
        ({"allocation": {"relu_1": 2}}, ValueError, "'relu_1'.*'dense_1', 'dense_2', 'dense_3'"),
        ({"exclude": ["dense_1", "dense_2", "dense_3"]}, ValueError, "must leave a layer"),
        ({"pattern": "channel", "exclude": ["dense_2"]}, ValueError, "no neuron or filter.*excluded layer reads"),
        ({"pattern": "channel", "allocation": {"dense_3": 2}}, ValueError, "'dense_3' has no meaning"),
    ],
)
def test_refusals_give_the_reason(options, error, message):
    with pytest.raises(error, match=message):
        Bench(*lenet()).pruner(wb.Pruning(SHOT, **options))


def test_other_refusals():
    with pytest.raises(TypeError, match=r"schedule \(0.9\) must be a Schedule: Cubic"):
        wb.Pruning(0.9)
    with pytest.raises(ValueError, match=r"keep \(4\) must be less than of \(4\)"):
        wb.NM(4, 4)
    with pytest.raises(ValueError, match=r"rows \(0\)"):
        wb.Block(0, 4)
    with pytest.raises(ValueError, match="needs a model with a Dense or Conv"):
        Bench(nn.Sequential([nn.ReLU()]), (3,)).pruner(wb.Pruning(SHOT))
