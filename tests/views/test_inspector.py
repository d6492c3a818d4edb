import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.views.tuner.helpers import small_experiment, text
from workbench import nn
from workbench._views.ticks import log_ticks, round_ticks


def mask_opacity(inspector):
    (png,) = re.findall('base64,([^"]*)', inspector._mask.value)
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(png))))[..., 3]


@pytest.mark.parametrize("name", ["dense_1", "dense_2"])
def test_it_shows_the_layer_that_is_picked(experiment, name):
    run = experiment.run(progress=False)
    inspector = wb.Inspector(run)
    inspector._layer.value = name
    store = run.network.params[name]
    mask, survivors = store[wb.Buffer.MASK], store[wb.Buffer.WEIGHTS][store[wb.Buffer.MASK]]
    np.testing.assert_array_equal(mask_opacity(inspector), 255 * mask)
    edges, counts = inspector._histogram.x[::2], inspector._histogram.y[1:-1:2]
    np.testing.assert_array_equal(counts, np.histogram(survivors, edges)[0])
    assert counts.sum() == mask.sum()
    np.testing.assert_array_equal(inspector._sparsity.y, run.layer_history.query("layer == @name")["sparsity"])
    assert f"{mask.sum()} of {mask.size} weights alive" in text(inspector._facts)
    assert f"{name} {mask.sum() / 48:.1%}" in text(inspector._shares)


def test_a_convolution_counts_its_multiplies_at_every_position():
    rng = np.random.default_rng(0)
    data = wb.Dataset(rng.normal(size=(40, 6, 6, 2)), rng.integers(2, size=40))
    model = nn.Sequential([nn.Conv(4, 3, name="<i>edges</i>"), nn.Flatten(), nn.Dense(2)])
    inspector = wb.Inspector(
        wb.Experiment(model, data, steps=wb.Steps(1, batch_size=8)).run(progress=False, until_step=0)
    )
    assert mask_opacity(inspector).shape == (4, 18)
    assert text(inspector._shares).endswith("<i>edges</i> 90.0% dense_1 10.0%")  # 72 * 16 and 128 multiplies
    assert "<i>" not in inspector._mask.value


def test_a_lone_survivor_of_a_large_layer_and_an_empty_layer_show():
    network = nn.Sequential([nn.Dense(2000), nn.Dense(3)]).build((12,))
    for store in network.params.values():
        store[wb.Buffer.MASK][:] = False
    network.params["dense_1"][wb.Buffer.MASK][1999, 4] = True
    inspector = wb.Inspector(small_experiment(model=network, pruning=None).run(progress=False, until_step=0))
    assert np.argwhere(mask_opacity(inspector)).tolist() == [[166, 4]]
    inspector._layer.value = "dense_2"
    assert text(inspector._facts).startswith("0 of 6,000 weights alive")
    assert not inspector._histogram.y.any()


def test_it_takes_a_run_loaded_without_data_and_nothing_but_a_run(experiment, tmp_path):
    experiment.run(progress=False).save(tmp_path / "run")
    assert len(wb.Inspector(wb.load_run(tmp_path / "run"))._sparsity.x) == 5
    with pytest.raises(TypeError, match="must be a Run"):
        wb.Inspector(experiment)


def test_ticks_are_round_and_cover_the_range():
    np.testing.assert_allclose(round_ticks(0.37, 0.62), [0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65])
    np.testing.assert_array_equal(round_ticks(0, 2, whole=True), [0, 1, 2])
    rng = np.random.default_rng(0)
    for low, high in [(0, 0), (3, 3), *np.sort(rng.normal(size=(300, 2)) * 10.0 ** rng.integers(-9, 30, (300, 1)))]:
        ticks = round_ticks(low, high)
        assert 2 <= len(ticks) <= 7
        assert ticks[0] <= low <= high <= ticks[-1]
        assert f"{ticks[1] - ticks[0]:.3e}"[:5] in ("1.000", "2.000", "5.000")


def test_logarithmic_ticks_are_round_and_cover_the_range():
    assert log_ticks(0.23, 2.3).tolist() == [0.2, 0.5, 1, 2, 5]
    for low, high in [(1, 1), (1e-9, 1e-9), *np.sort(10 ** np.random.default_rng(0).normal(0, 3, (300, 2)))]:
        ticks = log_ticks(low, high)
        assert 2 <= len(ticks) <= 8
        assert ticks[0] <= low <= high <= ticks[-1]
        assert {f"{tick:.3e}"[:5] for tick in ticks} <= {"1.000", "2.000", "5.000"}
