"""Several target columns, several labels to a row, and targets far from 1 in size."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench import nn

ROWS = np.arange(60)
FRAME = pd.DataFrame(
    {
        "area": ROWS * 1.5,
        "Heat Load": ROWS % 9 + 0.5,
        "cool": ROWS % 7,
        "wet": ROWS % 2 == 0,
        "hot": (ROWS % 20 == 0) * 1,
    }
)
X = np.random.default_rng(0).normal(size=(60, 2))


def test_a_list_of_columns_gives_the_same_regression_from_a_frame_and_from_a_file(tmp_path):
    FRAME.to_csv(tmp_path / "rooms.csv", sep=";", decimal=",", index=False)
    targets, options = ["cool", "heat_load"], {"drop": ["wet", "hot"]}
    from_file = wb.Dataset.from_csv(tmp_path / "rooms.csv", targets, validation=tmp_path / "rooms.csv", **options)
    from_frame = wb.Dataset.from_frame(FRAME, targets, validation=(FRAME, FRAME[["Heat Load", "cool"]]), **options)
    for data in (from_file, from_frame):
        assert (data.input_shape, data.classes) == ((1,), None)
        for _, y in (data.train, data.validation):
            np.testing.assert_array_equal(y, FRAME[["cool", "Heat Load"]])


def test_a_list_of_one_column_is_that_column_and_a_tuple_can_still_be_a_name():
    assert repr(wb.Dataset.from_frame(FRAME, ["wet"])) == repr(wb.Dataset.from_frame(FRAME, "wet"))
    nested = FRAME.set_axis(pd.MultiIndex.from_product([["room"], FRAME.columns]), axis=1)
    assert wb.Dataset.from_frame(nested, ("room", "wet")).classes.tolist() == [False, True]


def test_a_row_that_lacks_any_target_is_dropped():
    frame = FRAME.assign(cool=FRAME["cool"].mask(ROWS < 2), hot=FRAME["hot"].mask(ROWS == 5))
    with pytest.warns(UserWarning, match="^Dropped") as caught:
        data = wb.Dataset.from_frame(frame, ["cool", "hot"], validation=FRAME)
    assert [str(it.message).partition(" of")[0] for it in caught] == ["Dropped 2 rows", "Dropped 1 row"]
    np.testing.assert_array_equal(data.train[1], frame[["cool", "hot"]].dropna())
    np.testing.assert_allclose(data.train[0], data.encoder(frame.dropna()))


def test_labels_take_their_names_from_columns_and_a_rare_one_reaches_both_parts():
    for seed in range(5):
        for data in (
            wb.Dataset.from_frame(FRAME, ["wet", "hot"], task="multilabel", validation=1 / 3, seed=seed),
            wb.Dataset(X, FRAME[["wet", "hot"]], task="multilabel", validation=1 / 3, seed=seed),
        ):
            assert data.classes.tolist() == ["wet", "hot"]
            assert data.validation[1].sum(axis=0).tolist() == [10, 1]
    assert repr(data).endswith("multi-label, 2 labels>")


@pytest.mark.parametrize(("targets", "task"), [(["wet", "hot"], "multilabel"), (["cool", "Heat Load"], None)])
def test_a_frame_of_targets_is_read_by_name(targets, task):
    data = wb.Dataset.from_frame(FRAME, targets, task=task)
    run = wb.Experiment(nn.Sequential([nn.Dense(2)]), data, steps=wb.Steps(1, batch_size=8)).run(progress=False)
    for scored in (run, run.network):
        expected = scored.evaluate(FRAME, FRAME[targets].to_numpy(float))
        assert scored.evaluate(FRAME, FRAME[targets[::-1]]).equals(expected)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ([], {}, "must name at least one column"),
        (["cool", "Cool"], {}, "must name each column once"),
        (["cool", "col"], {}, "target 'col' is not among the columns"),
        (["wet", "hot"], {}, 'several labels to a row task="multilabel"'),
        (["wet", "hot"], {"task": "classification"}, 'must be one column for task="classification"'),
        (["wet", "cool"], {"task": "multilabel"}, "row 2 of frame, column 'cool', is 2, and the labels"),
        (["cool", "kind"], {}, "column 'kind', holds 'flat', which is not a number; several targets must all be"),
        (["cool", "hot"], {"drop": "hot"}, "drop must not name the target, 'hot'"),
        ("wet", {"scale_targets": True}, "is for a regression, and the task is classification"),
    ],
)
def test_bad_targets_are_refused_by_cause(target, options, message):
    with pytest.raises(ValueError, match=message):
        wb.Dataset.from_frame(FRAME.assign(kind="flat"), target, **options)


def test_multilabel_arrays_hold_only_0_and_1():
    with pytest.raises(ValueError, match=r"only 0 and 1 for a multi-label task, but row 0, column 1 is 0\.5"):
        wb.Dataset(X, FRAME[["hot", "Heat Load"]], task="multilabel")
    with pytest.raises(ValueError, match=r"is 'a'"):
        wb.Dataset(X, np.full((60, 2), "a"), task="multilabel")
    with pytest.warns(UserWarning, match="No training row has the label 1"):
        wb.Dataset(X, np.stack([ROWS % 2, 0 * ROWS], axis=1), task="multilabel")


@pytest.mark.parametrize("kind", [np.uint8, np.int64, np.float16, np.longdouble, "Int64", "Float32", Decimal, Fraction])
def test_targets_of_any_numeric_type_train_alike(kind):
    def loss(y):
        data = wb.Dataset(X, y, scale_targets=True)
        run = wb.Experiment(nn.Sequential([nn.Dense(1)]), data, steps=wb.Steps(1, batch_size=8), metrics=["mae"])
        return run.run(progress=False).history[["val_loss", "val_mae"]].to_numpy()

    y = [kind(int(it)) for it in 4 * ROWS] if kind in (Decimal, Fraction) else None
    y = y or (pd.Series(4 * ROWS, dtype=kind) if isinstance(kind, str) else (4 * ROWS).astype(kind))
    np.testing.assert_array_equal(loss(y), loss(4.0 * ROWS))


@pytest.mark.parametrize("y", [100 + X[:, 0], 50 * X[:, 0], X[:, 0] / 100, X * [1, 50]])
def test_targets_far_from_unit_scale_are_scaled(y):
    assert repr(wb.Dataset(X, y)).endswith("regression, scaled>")
    assert repr(wb.Dataset(X, y, scale_targets=False)).endswith("regression>")


def test_a_constant_target_can_be_scaled(tmp_path):
    np.savez(tmp_path / "parts.npz", x=X, y=np.stack([X[:, 0], np.full(60, 1234.1)], axis=1))
    data = wb.Dataset.from_npz(tmp_path / "parts.npz", scale_targets=True)
    run = wb.Experiment(nn.Sequential([nn.Dense(2)]), data, steps=wb.Steps(1, batch_size=8)).run(progress=False)
    np.testing.assert_allclose(run.network.predict(X)[:, 1], 1234.1, atol=3)
