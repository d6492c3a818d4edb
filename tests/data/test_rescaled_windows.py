"""Windows that were scaled or rearranged after the cut still stay with their recording."""

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import workbench as wb

CHANGES = {
    "each window standardised": lambda x: (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True),
    "each column standardised": lambda x: ((x - x.mean(axis=0)) / x.std(axis=0)).reshape(len(x), -1),
    "tapered": lambda x: x * np.hanning(48)[:, None],
    "time on the third axis": lambda x: x.transpose(0, 2, 1)[:, :, None],
}
TIMES, SETTINGS = np.linspace(0, 3, 40), np.linspace(1, np.e, 300)[:, None]
CURVES = {
    "decays": SETTINGS * np.exp(-TIMES),
    "peaks": np.exp(-((TIMES - SETTINGS) ** 2)),
    "phases": np.sin(5 * TIMES + SETTINGS),
    "frequencies": np.sin(5 * TIMES * SETTINGS),
}


@pytest.mark.parametrize("stride", [1, 24])
@pytest.mark.parametrize("change", CHANGES)
def test_no_recording_is_on_both_sides(change, stride):
    noise = np.random.default_rng(0).normal(size=(30, 80 + 9 * stride, 3))
    recordings = (sliding_window_view(noise, 25, axis=1) @ np.hanning(25))[:, : 48 + 9 * stride]
    x = sliding_window_view(recordings, 48, axis=1)[:, ::stride].reshape(300, 3, 48).transpose(0, 2, 1)
    data = wb.Dataset(CHANGES[change](x).astype(np.float32), np.arange(300) // 10, task="regression")
    assert not set(data.train[1]) & set(data.validation[1])
    assert len(data.validation[1]) == 60


@pytest.mark.parametrize("family", CURVES)
def test_curves_of_one_family_are_split_by_rows(family):
    x, y = CURVES[family], np.arange(300) % 2
    np.testing.assert_array_equal(wb.Dataset(x, y).train[0], wb.Dataset(x, y, groups=np.arange(300)).train[0])


def test_an_unsteady_clock_is_no_input_and_a_sorted_measurement_is():
    rng = np.random.default_rng(0)
    columns = {"tick": np.cumsum(rng.integers(15, 25, 400)), "mass": np.sort(rng.normal(50, 10, 400))}
    with pytest.warns(UserWarning, match="tick"):
        data = wb.Dataset.from_frame(pd.DataFrame(columns).assign(state=np.arange(400) < 200), "state")
    assert data.encoder.table["column"].tolist() == ["mass"]
