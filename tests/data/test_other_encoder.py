"""A table's data set, read by the encoder of another table."""

import pickle

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench._data.tables.encoder import encoder_from_records, without_unused
from workbench._data.variants import with_encoder

RNG = np.random.default_rng(0)
FIRST = pd.DataFrame({"a": RNG.normal(size=90), "b": RNG.normal(size=90), "line": ["01", "02", "X"] * 30, "y": 0.5})
SECOND = FIRST.assign(a=FIRST["a"].mask(FIRST.index == 3) + 9, b=2.0, line=["01", "02", "07"] * 30, more=FIRST["b"])
ENCODER = wb.Dataset.from_frame(FIRST.astype({"line": "category"}), "y").encoder


@pytest.mark.filterwarnings("ignore:Filled", "ignore:Column 'line'")
def test_the_rows_are_what_the_encoder_makes_of_them(tmp_path):
    frame = SECOND.assign(y=np.arange(90) + 0.5).iloc[:, ::-1]
    frame.to_csv(path := tmp_path / "second.csv", index=False)
    data = pickle.loads(pickle.dumps(wb.Dataset.from_csv(path, "y", test=path)))
    again = with_encoder(data, ENCODER)
    for x, y in (again.train, again.validation, again.test):
        np.testing.assert_allclose(x, ENCODER(frame.iloc[y.astype(int)]), rtol=1e-6)
    assert with_encoder(data, ENCODER) is again
    assert with_encoder(again, ENCODER) is again


def test_a_column_that_is_absent_is_named():
    with pytest.raises(ValueError, match="the input 'b' is not among the columns"):
        with_encoder(wb.Dataset.from_frame(FIRST.drop(columns=["b", "line"]), "y"), ENCODER)


def test_records_give_the_encoder_back_without_the_categories_of_an_unused_column():
    assert encoder_from_records(ENCODER.table.to_dict("records")) == ENCODER
    records = without_unused(ENCODER, [0]).table.to_dict("records")
    assert "X" not in str(records)
    np.testing.assert_array_equal(encoder_from_records(records)(FIRST[["a", "b"]]), ENCODER(FIRST) * [1, 1, 0, 0, 0])
