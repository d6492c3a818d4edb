"""The report, and what the Tuner leaves in its cell."""

import base64
import html
import io
import re

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from PIL import Image, ImageColor
from scipy import ndimage
from traitlets.config import Config

import workbench as wb
from tests.views.tuner.helpers import press, row, train, until
from workbench._views.tuner.model.trade_off import scene_of
from workbench._views.widget_tools import widgets_in

ODD = "<script>é & $x$ \x01"


def test_the_report_has_the_table_the_chart_the_verdicts_and_the_code(make_tuner, experiment, tmp_path):
    tuner = make_tuner(experiment, budget=wb.Budget(flash_bytes=1200))
    train(tuner, final_sparsity=0.5)
    press(tuner, "repeat")
    row(tuner, "run 1").label.value = ODD
    train(tuner, criterion="lamp")
    tuner.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert [source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:"]
    for line, figures in zip(re.findall("<tr>.*", page)[1:], tuner.table.itertuples(), strict=True):
        for shown in (figures.label, figures.settings, f"{figures.val_accuracy:.2%}", f"{figures.flash_bytes:,}"):
            assert html.escape(shown) in line
    assert "&nbsp;kB" in page
    assert not re.search(r"\d (kB|B|pt|±)", page[page.index("<table") : page.index("</table>")])  # It could wrap there.
    assert f"{html.escape(ODD)}, Repeat:" in page
    assert html.escape(tuner.code()) in page


def test_the_charts_dots_lie_at_the_runs_scores(tuner, tmp_path):
    for sparsity in (0.5, 0.7):
        train(tuner, final_sparsity=sparsity)
    tuner.report(tmp_path / "report.html")
    encoded = re.search('base64,([^"]*)', (tmp_path / "report.html").read_text(encoding="utf-8"))[1]
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGBA"))
    grid = np.flatnonzero((pixels[..., 3] == 64).mean(axis=1) > 0.5)  # The faint lines at the ticks.
    ticks = list(scene_of(tuner._state).y.ticks)
    for entry in tuner._state.runs.entries:
        has_color = (pixels == (*ImageColor.getrgb(entry.color), 255)).all(axis=-1)
        middle = np.nonzero(ndimage.binary_erosion(has_color, np.ones((9, 9))))[0].mean()  # Lines are thinner.
        read = np.interp(middle, [grid[0], grid[-1]], [ticks[-1], ticks[0]])
        assert read == pytest.approx(entry.run.history["val_loss"].iloc[-1], abs=0.01 * (ticks[-1] - ticks[0]))


def test_a_report_names_a_bad_path_and_its_button_overwrites_nothing(tuner, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="folder that exists"):
        tuner.report(tmp_path / "missing" / "report.html")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuner-report.html").write_text("precious")
    press(tuner, "report")
    assert (tmp_path / "tuner-report.html").read_text() == "precious"
    assert "have not trained" in (tmp_path / "tuner-report-2.html").read_text(encoding="utf-8")


@pytest.fixture
def shell(monkeypatch, tmp_path):
    """An IPython shell, whose `outputs` are the latest that it has been sent under each name."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.outputs = {}

    def publish(data, metadata, **_):
        shell.outputs[metadata["workbench"]] = data

    monkeypatch.setattr(shell.display_pub, "publish", publish)
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def findings(shell):
    return "".join(data.get("text/html", "") for data in shell.outputs.values())


@pytest.mark.slow
def test_the_findings_have_only_the_tags_that_an_export_keeps(shell, make_tuner, experiment):
    shell.user_ns["tuner"] = tuner = make_tuner(
        experiment.replace(metrics=["f1_macro"]), budget=wb.Budget(flash_bytes=9000)
    )
    shell.run_cell("tuner")
    run = train(tuner).run
    press(tuner, "repeat")
    row(tuner, "run 1").label.value = ODD
    shell.user_ns["inspector"] = wb.Inspector(run)
    shell.run_cell("inspector")
    assert set(re.findall(r"</?(\w+)", findings(shell))) == {"div", "span", "b", "pre", "code", "table", "tr", "td"}
    assert sum("image/png" in data for data in shell.outputs.values()) == 1
    for name, layer in run.network.summary().dropna().query("weights > 0").iterrows():
        assert f"<td>{name}</td><td>{layer['weights']}</td><td>{layer['alive']}</td>" in findings(shell)


def test_a_row_that_a_job_adds_refers_to_no_older_widget(tuner):
    """A page that is being reloaded would wait for that widget, and never get the panel."""
    older = set(widgets_in(tuner._panel.widget))
    train(tuner)
    train(tuner, final_sparsity=0.5)
    rows = [set(widgets_in(row(tuner, label).widget)) for label in tuner.runs]
    assert len(set().union(*rows) - older) == sum(map(len, rows))


def test_the_findings_in_the_cell_follow_every_change(shell, tuner):
    shell.user_ns["tuner"] = tuner
    shell.run_cell("tuner")
    train(tuner)
    assert "cubic to 80%" in findings(shell)
    row(tuner, "run 1").label.value = "mine"
    assert "Code for mine" in findings(shell)
    row(tuner, "mine").remove.click()
    assert "cubic to 80%" not in findings(shell)


@pytest.mark.parametrize("is_shown_again", [False, True])
def test_running_the_cell_again_stops_work_that_would_go_on_unseen(shell, make_tuner, gate, is_shown_again):
    shell.user_ns["tuner"] = old = make_tuner(gate.experiment())
    shell.run_cell("tuner")
    old._panel.buttons["repeat"].click()
    gate.wait_until_reached()
    until(lambda: old.runs)
    shell.run_cell("'another cell'")
    assert not old._state.queue.current.cancelled
    shell.user_ns["tuner"] = old if is_shown_again else make_tuner(gate.experiment())
    shell.run_cell("tuner")
    assert bool(old._state.queue.current.cancelled) != is_shown_again
