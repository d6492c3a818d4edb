import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench._data.inputs import checked_inputs
from workbench._data.targets import classes_from_json, classes_to_json, encode_targets

X = np.arange(120, dtype=np.float32).reshape(40, 3)
Y = np.arange(40) % 4


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "x",
    [
        X.tolist(),
        X.astype(np.float64),
        X.astype(np.float16),
        X.astype(np.int64),
        X.astype(">f4"),
        X.astype(object),
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        read_only(X),
        pd.DataFrame(X),
    ],
    ids=lambda x: type(x).__name__,
)
def test_any_layout_gives_the_same_data(x):
    data, plain = wb.Dataset(x, Y.tolist()), wb.Dataset(X, Y)
    assert data.train[0].dtype == np.float32
    assert data.train[0].flags.c_contiguous
    np.testing.assert_array_equal(data.train[0], plain.train[0])
    assert data._fingerprint == plain._fingerprint


def test_uint8_stays_uint8_and_is_other_data_than_the_same_floats():
    data = wb.Dataset(X.astype(np.uint8), Y)
    assert data.train[0].dtype == np.uint8
    assert data._fingerprint != wb.Dataset(X, Y)._fingerprint


@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, pd.Categorical, lambda y: np.array(y)[:, None]])
def test_string_labels_stay_the_users_own(wrap):
    names = ["pear", "apple", "fig", "kiwi"]
    data = wb.Dataset(X, wrap([names[label] for label in Y]))
    assert data.classes.tolist() == ["apple", "fig", "kiwi", "pear"]
    x, y = data.train
    assert y.ravel().tolist() == [names[int(row[0]) // 3 % 4] for row in x]
    np.testing.assert_array_equal(data.classes[data._train_samples.targets], y.ravel())


@pytest.mark.parametrize(
    ("y", "classes"),
    [(Y > 1, [False, True]), (Y * 10 - 10, [-10, 0, 10, 20]), (Y.astype(float), [0, 1, 2, 3]), (Y + 0.5, None)],
)
def test_task_follows_from_the_labels(y, classes):
    assert classes_to_json(wb.Dataset(X, y).classes) == classes


def test_task_settles_what_the_labels_do_not():
    with pytest.raises(ValueError, match=r"40 distinct whole numbers.*task="):
        wb.Dataset(X, np.arange(40))
    assert wb.Dataset(X, np.arange(40), task="regression", scale_targets=True)._train_samples.targets.shape == (32, 1)
    assert wb.Dataset(X, X[:, :2] + 0.5, scale_targets=True)._validation_samples.targets.shape == (8, 2)
    assert wb.Dataset(X, Y + 0.5, task="classification").classes.tolist() == [0.5, 1.5, 2.5, 3.5]


@pytest.mark.parametrize("seed", range(20))
def test_split_is_a_stratified_partition(seed):
    rng = np.random.default_rng(seed)
    counts, share = rng.integers(5, 60, size=rng.integers(2, 9)), rng.uniform(0.05, 0.7)
    y = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    data = wb.Dataset(np.arange(len(y))[:, None], y, validation=share, seed=seed)
    train, validation = (part[0][:, 0].astype(int) for part in (data.train, data.validation))
    assert sorted([*train, *validation]) == list(range(len(y)))
    assert len(validation) == round(share * len(y))
    np.testing.assert_array_equal(data.validation[1], y[validation])
    proportional = counts * len(validation) / len(y)
    assert np.abs(np.bincount(y[validation], minlength=len(counts)) - proportional).max() < 1


def test_regression_split_covers_the_range_of_the_target():
    y = np.arange(1000) + 0.5
    _, held_out = wb.Dataset(y[:, None], y, scale_targets=True).validation
    assert np.histogram(held_out, bins=10, range=(0, 1000))[0].tolist() == [20] * 10


def test_a_class_of_one_row_trains():
    data = wb.Dataset(X, ["rare"] + ["common"] * 39, validation=0.9)
    assert "rare" in data.train[1]


def test_seed_decides_the_split():
    first, again, other = (wb.Dataset(X, Y, seed=seed).validation[0] for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_given_pairs_are_kept_in_order_and_safe_from_edits():
    x, y = X.copy(), Y.copy()
    data = wb.Dataset(x[:20], y[:20], validation=(x[20:30], y[20:30]), test=(x[30:], y[30:]))
    x[:], y[:] = 0, 0
    parts = data.train, data.validation, data.test
    np.testing.assert_array_equal(np.concatenate([part[0] for part in parts]), X)
    np.testing.assert_array_equal(np.concatenate([part[1] for part in parts]), Y)
    with pytest.raises(ValueError, match="read-only"):
        data.train[0][0] = 1


def test_a_label_that_never_trains_is_pointed_out_at_the_users_line():
    with pytest.warns(UserWarning, match="No training row has the label 9") as caught:
        wb.Dataset(X, Y, validation=(X[:1], [9]))
    assert caught[0].filename == __file__


def with_value(value):
    x = X.astype(np.float64)
    x[7, 2] = value
    return x


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": with_value(np.nan)}, r"x\[7, 2\] is nan"),
        ({"x": with_value(-np.inf).astype(np.float32)}, r"x\[7, 2\] is -inf"),
        ({"x": with_value(1e39)}, r"finite in float32.*1e\+39"),
        ({"x": np.ma.masked_equal(X, 5)}, "1 masked"),
        ({"x": X[:0], "y": Y[:0]}, "x must not be empty"),
        ({"x": X[:, :0]}, "x must not be empty"),
        ({"x": X[:, 0]}, r"reshape\(-1, 1\)"),
        ({"x": [[1, 2], [3]]}, "rectangular"),
        ({"x": X.astype(str)}, "real numbers, not text"),
        ({"x": X + 1j}, "real numbers, not complex"),
        ({"x": [[1, None]]}, r"x\[0, 1\] is None"),
        ({"x": None}, "x must be an array"),
        ({"y": Y[:-1]}, "x has 40 rows but y has 39"),
        ({"y": ["a", "b", float("nan"), "a"] * 10}, r"y\[2\] is nan"),
        ({"y": [1, None] * 20}, r"y\[1\] is None"),
        ({"y": np.where(Y == 3, np.nan, Y)}, r"y\[3\] is nan"),
        ({"y": np.eye(4)[Y]}, "argmax"),
        ({"y": np.zeros(40, int)}, "at least two classes"),
        ({"y": [f"row {row}" for row in range(40)]}, "identifier"),
        ({"y": Y.astype(str), "task": "regression"}, "numbers for regression"),
        ({"task": "classify"}, r"task \('classify'\)"),
        ({"seed": -1}, r"seed \(-1\)"),
        ({"validation": 0}, r"validation \(0\)"),
        ({"validation": 20}, r"validation \(20\)"),
        ({"validation": None}, "validation must be a share"),
        ({"validation": (X[:, :2], Y)}, r"shape \(3,\), as x has, not \(2,\)"),
        ({"validation": (X, Y.astype(str))}, "validation y must hold labels like"),
        ({"test": "x"}, r"test must be a share between 0 and 1 or an \(x, y\) pair"),
        ({"test": 0.8}, "must leave a share to train on"),
        ({"x": X[:2], "y": Y[:2]}, "too few"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.Dataset(**{"x": X, "y": Y} | changes)


def test_a_bad_value_is_placed_rightly_far_into_a_large_array():
    x = np.zeros((3000, 1000), np.float32)
    x[2999, 5] = np.nan
    with pytest.raises(ValueError, match=r"x\[2999, 5\]"):
        checked_inputs(x, "x")


def test_inputs_that_are_ready_are_not_copied():
    assert checked_inputs(X, "x") is X
    assert checked_inputs(X[:0], "x").shape == (0, 3)


def test_fingerprint_sees_inputs_labels_split_and_task_but_not_the_test_set():
    base = wb.Dataset(X, Y)._fingerprint
    others = [
        wb.Dataset(with_value(0), Y),
        wb.Dataset(X, Y + 1),
        wb.Dataset(X, Y, seed=1),
        wb.Dataset(X, Y, task="regression"),
        wb.Dataset(X[..., None], Y),
    ]
    assert len({base, *(other._fingerprint for other in others)}) == 6
    assert wb.Dataset(X, Y, test=(X, Y))._fingerprint == base


def test_fingerprint_is_the_one_that_saved_runs_hold():
    digest = "bfee56b2fb9a6cba1ba588ea162dfc8026f3584e56b3b9b92146693de369a9b4"
    assert wb.Dataset(X, Y, validation=(X, Y))._fingerprint == digest


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))])
def test_copies_hold_the_same_data(clone):
    data = wb.Dataset(X, Y)
    twin = clone(data)
    assert twin._fingerprint == data._fingerprint
    assert not twin.train[0].flags.writeable


def test_targets_follow_the_order_of_the_classes():
    assert encode_targets(["b", "a"], np.array(["b", "a"])).tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"y holds \['z'\], not among the classes \['a', 'b'\]"):
        encode_targets(["a", "z"], np.array(["a", "b"]))


@pytest.mark.parametrize("saved", [["a", "b"], [False, True], [-1, 5], [0.5, 2.0]])
def test_classes_survive_json_with_their_type(saved):
    assert repr(classes_to_json(classes_from_json(saved))) == repr(saved)


@pytest.mark.parametrize("saved", ["ab", [], [1, "a"], [1, 1], [[1], [2]], [None], [0.5, float("nan")]])
def test_damaged_classes_are_refused(saved):
    with pytest.raises(ValueError, match="classes"):
        classes_from_json(saved)
