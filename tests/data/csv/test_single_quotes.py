"""Cells in single quotes lose them, and apostrophes stay."""

import csv

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench._data.dataset import fingerprint_of

PLACES = ["Paris, Texas", "L'Aquila", 'the "Hub"', "a;b c"]
FRAME = pd.DataFrame({"body mass": np.random.default_rng(0).normal(size=40).round(3), "place": PLACES * 10})
FRAME["state"] = ["high", "high", "low", "it's low", "low"] * 8


def load(tmp_path, text):
    (tmp_path / "table.csv").write_text(text)
    return wb.Dataset.from_csv(tmp_path / "table.csv", "state")


@pytest.mark.parametrize("sep", [",", ";", "\t", " "])
@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
def test_single_quotes_are_read_as_quotes(tmp_path, sep, quoting):
    data = load(tmp_path, FRAME.to_csv(index=False, sep=sep, quotechar="'", quoting=quoting))
    expected = wb.Dataset.from_frame(FRAME, "state")
    assert (fingerprint_of(data), data.encoder) == (fingerprint_of(expected), expected.encoder)


@pytest.mark.parametrize(
    ("cells", "place", "state"),
    [
        ("'O'Hare' , 'it\\'s'", "O'Hare", "it's"),
        ("'90s,the dogs'", "'90s", "the dogs'"),
        ("'a' or 'b',5'", "'a' or 'b'", "5'"),
        ("\"'x'\",\"p,'q',r\"", "'x'", "p,'q',r"),
    ],
)
def test_apostrophes_stay(tmp_path, cells, place, state):
    rows = [f"{mass},{cells if row % 3 == 0 else 'z,z'}\n" for row, mass in enumerate(FRAME["body mass"])]
    data = load(tmp_path, "mass,place,state\n" + "".join(rows))
    assert data.encoder.table["category"].tolist() == [None, place, "z"]
    assert data.classes.tolist() == [state, "z"]
