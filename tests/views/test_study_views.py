import io

import numpy as np
import pytest

import workbench as wb
from tests.studies import small
from workbench import optim
from workbench._progress import default_views
from workbench._progress.study_report import StudyReport
from workbench._progress.terminal import StudyText


def legend(figure):
    figure.savefig(io.BytesIO())
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "y"), [("sparsity", "val_loss"), ("multiplies", "val_accuracy"), ("file_bytes", "val_loss")]
)
def test_the_frontier_is_a_curve_with_a_band(x, y):
    curve = wb.frontier(small.experiment(), [0.95, 0.5, 0.8], progress=False)
    figure = curve.plot(x=x, y=y)
    assert legend(figure) == ["dense", "Cubic"]
    (axes,), summary = figure.axes, curve.summary(metric=y)
    points = summary.assign(x=curve.summary(metric=x)["mean"]).drop("dense").sort_values("x")
    np.testing.assert_allclose(axes.lines[-1].get_xydata(), points[["x", "mean"]])
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {*points["low"], *points["high"]}
    assert list(axes.lines[-2].get_ydata()) == [summary.loc["dense", "mean"]] * 2


def test_each_kind_of_schedule_gets_its_own_curve():
    kinds = {"cubic": wb.Cubic(5, 30, 0.5), "one-shot": wb.OneShot(20, 0.5), "later cubic": wb.Cubic(9, 30, 0.5)}
    variants = {
        f"{name} {sparsity:.0%}": wb.Pruning(schedule.replace(final_sparsity=sparsity))
        for name, schedule in kinds.items()
        for sparsity in (0.9, 0.95)
    }
    assert legend(wb.sweep(small.experiment(), variants, seeds=1, progress=False).plot()) == list(kinds)


def test_labels_stay_text_and_failed_variants_are_left_out():
    base = small.experiment()
    variants = {r"$\oops$": small.cubic(), "_hidden": small.cubic(start=3), 3: base.replace(optimizer=optim.SGD(1e30))}
    result = wb.sweep(base, variants, seeds=2, progress=False)
    assert legend(result.plot()) == [r"\$\oops\$", "_hidden"]
    figure = result.plot(x="label")
    figure.savefig(io.BytesIO())
    assert [tick.get_text() for tick in figure.axes[0].get_xticklabels()] == [r"\$\oops\$", "_hidden", "3"]


@pytest.mark.parametrize("x", ["sparsity", "multiplies", "label"])
def test_a_sweep_with_nothing_finished_still_plots(x):
    result = wb.sweep(small.experiment(optimizer=optim.SGD(1e30)), {"dense": None}, seeds=1, progress=False)
    assert result.plot(x=x)._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_search_figure_shows_every_trial():
    pytest.importorskip("optuna")
    found = wb.search(small.experiment(pruning=wb.Pruning(wb.OneShot(40, 0.8))), trials=5, seeds=1, progress=False)
    figure = found.plot()
    assert legend(figure) == ["trial", "lowest so far", "original", "best"]
    assert list(figure.axes[0].lines[0].get_ydata()) == found.table["val_loss"].tolist()
    assert [line.get_ydata()[-1] for line in figure.axes[1].lines] == [0.8] * 7


def test_piped_progress_is_a_line_a_run_and_then_the_verdict(capsys):
    wb.sweep(small.experiment(), {"a": None, "b": None}, seeds=2)
    lines = [line for line in capsys.readouterr().out.splitlines() if not line.startswith("Compiling")]
    assert [line.split(",")[0] for line in lines[:-1]] == [
        *(f"Sweep: {done}/4 runs" for done in range(5)),
        "Sweep finished: 4/4 runs",
    ]
    assert lines[-1].startswith("'b' has the same validation loss as 'a'")


def test_a_terminal_line_rewrites_itself(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdout", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    StudyText("Sweep").update(StudyReport(1, 4, failed=1, total_seconds=2, seconds_left=65), 0.3, False)
    assert terminal.getvalue() == "\r\x1b[2K 30% Sweep: 1/4 runs, 1 failed, 0h 00m 02s elapsed, 0h 01m 05s left"


def test_in_a_notebook_the_panel_has_a_stop_button_and_escapes_labels(monkeypatch):
    shown = []
    monkeypatch.setattr(default_views, "in_notebook", lambda: True)
    monkeypatch.setattr("IPython.display.display", lambda widget, **_: shown.append(widget))
    result = wb.sweep(small.endless(), {"dense": None, "<b>bold</b>": small.cubic()}, background=True)
    text, bar, button = shown[0].children
    button.click()
    result.wait()
    assert shown[0].children == (text, bar)
    assert "Sweep stopped: 0/6 runs" in text.value
    assert "&lt;b&gt;bold" in text.value
    assert "<b>" not in text.value

    wb.sweep(small.experiment(), {"dense": None})
    assert shown[1].children[1].value == 1
