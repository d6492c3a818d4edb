"""Figures stay readable: no text covers other text, outliers do not set the scale, and numbers are written out."""

import io
import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PolyCollection
from matplotlib.transforms import Bbox

import workbench as wb
from tests.studies import small
from workbench import nn
from workbench._studies.plan import make_plan
from workbench._views.chart_layout import place_labels
from workbench._views.study_figures import plot_sweep


def frontier_figure(losses, x="sparsity", y="val_loss"):
    """The plot of a frontier whose runs had these scores, given as {sparsity: one for each seed}."""
    variants = {f"{100 * level:g}%" if level else "dense": small.cubic(level) if level else None for level in losses}
    rows = [
        {
            "label": label,
            "seed": seed,
            "status": "finished",
            "sparsity": level,
            "multiplies": 1e5 * (1 - level),
            y: score,
        }
        for label, (level, scores) in zip(variants, losses.items(), strict=True)
        for seed, score in enumerate(scores)
    ]
    return plot_sweep(pd.DataFrame(rows), make_plan(small.experiment(), variants, 3), x, y, wb.Target(), None)


def shown_texts(axes):
    ticks = [
        label
        for axis in (axes.xaxis, axes.yaxis)
        for label, place in zip(axis.get_ticklabels(), axis.get_ticklocs(), strict=False)
        if min(axis.get_view_interval()) <= place <= max(axis.get_view_interval())
    ]
    texts = [*ticks, *axes.texts, axes.xaxis.get_offset_text(), axes.yaxis.get_offset_text()]
    return [text for text in texts if text.get_visible() and text.get_text()]


def overlaps(figure):
    figure.savefig(io.BytesIO())
    pairs = (pair for axes in figure.axes for pair in combinations(shown_texts(axes), 2))
    return [(a.get_text(), b.get_text()) for a, b in pairs if a.get_window_extent().overlaps(b.get_window_extent())]


def prices(**changes):
    x = np.random.default_rng(0).normal(size=(320, 12)).astype(np.float32)
    data = wb.Dataset(x, 5e6 + 1.5e6 * x[:, :1], task="regression", scale_targets=True)
    model = nn.Sequential([nn.Dense(400), nn.ReLU(), nn.Dense(1)])
    return small.experiment(model=model, data=data, metrics=["mae", "r2"], **changes)


def test_labels_stay_inside_and_clear_of_points_and_each_other():
    rng = np.random.default_rng(0)
    points, sizes = rng.uniform(0, 300, (30, 2)), rng.uniform((20, 10), (70, 14), (30, 2))
    places = place_labels(points, sizes, (0, 0, 300, 300))
    boxes = [Bbox([at - size / 2, at + size / 2]) for at, size in zip(places, sizes, strict=True) if at is not None]
    assert len(boxes) >= 24
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert not any(box.count_contains(points) or box.min.min() < 0 or box.max.max() > 300 for box in boxes)
    assert place_labels([(5, 5)], [(50, 10)], (0, 0, 40, 40)) == [None]


@pytest.mark.slow
def test_the_names_of_points_that_lie_close_together_do_not_overlap():
    levels = (0, 0.5, 0.9, 0.905, 0.91, 0.915, 0.99)
    figure = frontier_figure({level: [0.3 + level**99, 0.31 + level**99] for level in levels}, x="multiplies")
    assert overlaps(figure) == []
    assert sum(text.get_visible() for text in figure.axes[0].texts) >= 5


@pytest.mark.slow
@pytest.mark.parametrize("x", ["sparsity", "label"])
def test_an_outlier_is_marked_at_the_edge_and_its_band_is_not_drawn(x):
    losses = {0: [0.3, 0.31, 0.32], 0.5: [0.31, 0.32, 0.33], 0.9: [0.34, 0.35, 0.36], 0.99: [0.5, 2.5, 60]}
    (axes,) = frontier_figure(losses, x=x).axes
    low, high = axes.get_ylim()
    assert 0.25 < low < 0.3
    assert 0.36 < high < 0.4
    assert [text.get_text() for text in axes.texts] == ["21.0"]
    bands = [path for it in axes.collections if isinstance(it, PolyCollection) for path in it.get_paths()]
    assert [path.vertices[:, 0].max() for path in bands] == [0.9] * (x == "sparsity")


def test_intervals_that_are_all_wide_are_all_shown():
    (axes,) = frontier_figure({level: [0.3, 0.4, 0.5 + level / 100] for level in (0, 0.5, 0.9)}).axes
    assert axes.get_ylim()[0] < 0.16 < 0.65 < axes.get_ylim()[1]


@pytest.mark.slow
def test_large_errors_are_written_out_and_their_ticks_do_not_touch():
    experiment = prices(pruning=small.cubic(0.999))
    with pytest.warns(UserWarning, match="floor|guess"):
        run = experiment.run(progress=False)
    dense = experiment.replace(pruning=None).run(progress=False).network
    comparison = wb.compare({"dense": dense, "pruned": run.network}, *experiment.data.validation, metrics=["mae"])
    layers = wb.sensitivity(dense, experiment.data, metric="mae", progress=False)
    texts = [repr(comparison), repr(layers)]
    for figure in (run.plot(), comparison.plot(), layers.plot()):
        assert overlaps(figure) == []
        texts += [text.get_text() for axes in figure.axes for text in shown_texts(axes)]
    assert [text for text in texts if re.search(r"\de[-+\N{MINUS SIGN}]?\d", text)] == []
    assert f"{comparison.table.loc['pruned', 'mae']:,.0f}" in texts[0]
    assert texts[1].startswith(f"Change in validation MAE, from {comparison.table.loc['dense', 'mae']:,.0f},")
    assert "4,000,000" in texts
