"""A column that only counts the rows is no input, and a measurement is."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench import nn

RNG = np.random.default_rng(0)
ROWS = np.arange(300)
FRAME = pd.DataFrame({"a": RNG.normal(size=300), "y": np.where(ROWS < 180, "well", "ill")})
COUNTERS = {
    "from one": ROWS + 1,
    "floats": ROWS + 1.0,
    "down in tens": 9000 - 10 * ROWS,
    "with gaps": np.sort(RNG.choice(900, 300, replace=False)),
    "with an empty cell": np.where(ROWS == 7, np.nan, ROWS),
    "shuffled": RNG.permutation(ROWS),
    "restarting for each class": ROWS % 180,
    "clock time": 1.7e9 + 0.02 * ROWS,
    "rounded seconds": (ROWS / 30).round(3),
}
MEASUREMENTS = {
    "sorted ages": np.sort(RNG.integers(18, 90, 300)),
    "sorted prices": np.sort(RNG.integers(100_000, size=300)),
    "sorted fractions": np.sort(RNG.normal(size=300)),
    "dense whole numbers": RNG.integers(600, size=300),
    "hour of the day": ROWS % 24,
    "squares": ROWS**2,
    "logarithms": np.log1p(ROWS),
}


def inputs(data):
    return data.encoder.table["column"].tolist()


@pytest.mark.parametrize("name", COUNTERS)
def test_a_counter_is_left_out_unless_it_is_kept_by_name(name):
    frame = FRAME.assign(reading=COUNTERS[name])
    with pytest.warns(UserWarning, match=r"'reading' counts the rows.*drop=\{'reading': False\}"):
        assert inputs(wb.Dataset.from_frame(frame, "y")) == ["a"]
    assert inputs(wb.Dataset.from_frame(frame.dropna(), "y", drop={"reading": False})) == ["a", "reading"]


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_a_measurement_is_kept(name):
    assert inputs(wb.Dataset.from_frame(FRAME.assign(reading=MEASUREMENTS[name]), "y")) == ["a", "reading"]


def test_a_counter_that_was_copied_with_its_rows_is_left_out():
    with pytest.warns(UserWarning, match="counts the rows"):
        assert inputs(wb.Dataset.from_frame(pd.concat([FRAME.assign(sample=ROWS)] * 3), "y")) == ["a"]


def test_a_tabulated_function_keeps_its_grid():
    grid = np.linspace(-3, 3, 300)
    assert inputs(wb.Dataset.from_frame(FRAME.assign(x=grid, y=np.sin(grid)), "y")) == ["a", "x"]
    assert inputs(wb.Dataset.from_frame(pd.DataFrame({"x": ROWS, "y": np.sin(grid)}), "y")) == ["x"]
    assert inputs(wb.Dataset.from_frame(pd.DataFrame({"x": grid, "y": grid > 0}), "y")) == ["x"]
    with pytest.raises(ValueError, match=r"no column to use as an input.*drop=\{'x': False\}"):
        wb.Dataset.from_frame(pd.DataFrame({"x": ROWS, "y": grid > 0}), "y")


def test_a_run_that_used_a_counter_gets_it_back(tmp_path):
    FRAME.assign(sample=ROWS).to_csv(path := tmp_path / "table.csv", index=False)
    data = wb.Dataset.from_csv(path, "y", drop={"sample": False})
    run = wb.Experiment(nn.Sequential([nn.Dense(2)]), data, steps=wb.Steps(1, batch_size=8)).run(progress=False)
    run.save(tmp_path / "run")
    with pytest.warns(UserWarning, match="counts the rows"):
        loaded = wb.load_run(tmp_path / "run", wb.Dataset.from_csv(path, "y"))
    np.testing.assert_array_equal(loaded.experiment.data.train[0], data.train[0])
