"""The main chart's axes, on scores that are given and not trained for."""

import dataclasses
import itertools

import numpy as np
import pytest

from tests.views.tuner.helpers import captions, press, row, train
from workbench._views.tuner.model.captions import CAPTION_GAP, place_captions, text_width
from workbench._views.tuner.model.trade_off import scene_of


def ending_at(tuner, column, scores):
    """The first score is the baseline's."""
    for index in range(len(scores) - len(tuner.runs or "x")):
        train(tuner, final_sparsity=0.5 + index / 100)
    for entry, score in zip(tuner._state.runs.entries, scores, strict=True):
        entry.result = dataclasses.replace(entry.result, metrics=entry.metrics | {column: score})
    tuner._state.notify()
    return tuner._panel.trade_off


def span(chart):
    return chart.y_axis.scale.min, chart.y_axis.scale.max


def test_the_axis_fits_where_runs_ended_and_not_where_they_began(tuner):
    chart = ending_at(tuner, "val_loss", [0.001, 0.02])
    assert tuner.chosen.history["val_loss"].iloc[0] > 0.2
    assert span(chart) == (0, 0.025)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "scores", "side"),
    [("val_loss", [0.40, 0.41, 0.44, 8.0], "above"), ("val_accuracy", [0.88, 0.87, 0.84, 0.1], "below")],
)
def test_a_wrecked_run_is_marked_at_the_edge_until_one_zooms_out(make_tuner, experiment, metric, scores, side):
    tuner = make_tuner(experiment, metric=metric)
    chart = ending_at(tuner, metric, scores)
    low, high = span(chart)
    assert chart.finals.y.tolist() == scores[:3]
    assert np.ptp(scores[:3]) > 0.5 * (high - low)
    assert getattr(chart, side).y.tolist() == [high if side == "above" else low]

    tuner._state.choose(tuner._state.runs.dense)
    getattr(chart, side)._handle_custom_msgs(None, {"event": "element_click", "data": {"index": 0}})
    assert tuner.chosen is tuner.runs["run 3"]
    chart.zoom_in.click()
    assert chart.finals.y.tolist() == scores[:2]
    for _ in range(9):
        chart.zoom_out.click()
    assert chart.finals.y.tolist() == scores
    assert span(chart)[0] == 0
    assert metric == "val_loss" or span(chart)[1] == 1


@pytest.mark.slow
def test_any_scores_give_an_axis_that_holds_the_best_run_and_the_baseline(tuner):
    rng = np.random.default_rng(0)
    for _ in range(100):
        scores = (10.0 ** rng.uniform(-9, 12) * rng.choice([0, 1, 1, 1.001, 1.2, 30, 1e6], 4)).tolist()
        ending_at(tuner, "val_loss", scores)
        axis = scene_of(tuner._state).y
        assert 0 <= axis.low <= min(scores) <= scores[0] <= axis.high
        assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 7


def test_the_chosen_dot_has_a_ring_and_each_dot_a_tooltip(tuner):
    train(tuner, final_sparsity=0.5)
    train(tuner, final_sparsity=0.6)
    chart = tuner._panel.trade_off
    for index, (label, run) in enumerate(tuner.runs.items()):
        row(tuner, label).choose.click()
        assert (chart.halo.x.tolist(), chart.halo.y.tolist()) == ([chart.finals.x[index]], [chart.finals.y[index]])
        assert chart.finals.names[index].startswith(f"{label}\n")
        assert f"accuracy: {run.history['val_accuracy'].iloc[-1]:.2%}" in chart.finals.names[index]
    assert sorted(captions(tuner)) == list(tuner.runs)


@pytest.mark.slow
def test_no_caption_lies_on_another_or_on_a_dot_at_any_width(tuner):
    from matplotlib.textpath import TextPath
    from matplotlib.transforms import Bbox

    rng = np.random.default_rng(0)
    ending_at(tuner, "val_loss", [0.4] * 6)
    for entry, label in zip(tuner._state.runs.entries[1:], ("best fit", "narrow dense", "W" * 30), strict=False):
        tuner._state.rename(entry, label)
        assert TextPath((0, 0), label, size=11).get_extents().width <= text_width(label, 11)
    placed = 0
    for _ in range(40):
        scene = scene_of(tuner._state)
        x_span, y_span = scene.x.high - scene.x.low, scene.y.high - scene.y.low
        places = np.clip(rng.random(2) + rng.choice([0.02, 0.2]) * rng.normal(size=(6, 2)), 0, 1)
        pairs = zip(scene.dots, places, strict=True)
        dots = [it._replace(x=x * x_span, y=scene.y.low + y * y_span) for it, (x, y) in pairs]
        found = place_captions(dataclasses.replace(scene, dots=dots, limit=x_span * rng.random()), 340, 160, 11)
        placed += len(found)
        for width in (340, 500, 900):
            boxes = []
            for x, y, words, side in found:
                near, middle = width * x / x_span + side * CAPTION_GAP, 160 * (y - scene.y.low) / y_span
                boxes.append(Bbox([[near, middle - 5.5], [near + side * text_width(words, 11), middle + 5.5]]))
            marks = [Bbox([place - 5, place + 5]) for place in places * [width, 160]]
            assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
            assert not any(box.count_overlaps(marks) or box.xmin < 0 or box.xmax > width for box in boxes)
    assert placed > 40 * 4


@pytest.mark.slow
@pytest.mark.parametrize("score", [0.42, 8.0], ids=["one seed went astray", "an outlier"])
def test_a_very_wide_interval_is_a_line_and_leaves_the_axis_to_the_runs(tuner, score):
    chart = ending_at(tuner, "val_loss", [0.40, 0.41, 0.44, score])
    before = span(chart)
    press(tuner, "repeat")
    for entry, half in ((tuner._state.runs.dense, 0.001), (tuner._state.runs.chosen, 20)):
        bands = {
            name: [x, [middle - half] * len(x), [middle + half] * len(x)]
            for name, middle in (("loss_band", 0.3), ("val_loss_band", entry.metrics["val_loss"]))
            for x in getattr(entry.repeats, name)[:1]
        }
        entry.repeats = dataclasses.replace(entry.repeats, **bands)
    tuner._state.notify()
    assert span(chart) == before
    assert len(chart.bars.colors) == 2
    assert chart.bands.fill_colors == tuner._panel.charts.loss.bands.fill_colors == [tuner._state.runs.dense.color]


@pytest.mark.parametrize("cost", ["flash_bytes", "ram_bytes", "cycles", "instructions"])
def test_the_x_axis_can_be_a_cost(tuner, cost):
    train(tuner)
    chart = tuner._panel.trade_off
    chart.x_menu.value = cost
    costs = [run.network.footprint()[cost] for run in tuner.runs.values()]
    ticks = {float(at): float(label.replace("k", "e3")) for at, label in chart.x_axis.tick_labels.items()}
    read = np.exp(np.interp(chart.finals.x, list(ticks), np.log(list(ticks.values()))))
    np.testing.assert_allclose(read, costs, rtol=0.01)
