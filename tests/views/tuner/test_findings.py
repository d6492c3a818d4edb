"""The report, and what the Tuner leaves in its cell."""

import base64
import html
import re
from xml.etree import ElementTree

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import workbench as wb
from tests.views.tuner.helpers import press, row, train, until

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
    assert f"{html.escape(ODD)}, Repeat:" in page
    assert html.escape(tuner.code()) in page

    svg_chart = ElementTree.fromstring(base64.b64decode(re.search('base64,([^"]*)', page)[1]))
    words = {it.text: it for it in svg_chart.findall("{*}text")}
    assert {"dense", ODD[:-1], "run 2", "budget", "validation accuracy"} <= set(words)
    ticks = sorted((float(it.get("y")) - 4, float(text[:-1])) for text, it in words.items() if text.endswith("%"))
    (top, most), (bottom, least) = ticks[0], ticks[-1]
    heights = [float(it.get("cy")) for it in svg_chart.findall("{*}circle[@r='5']")]
    read = [most + (least - most) * (y - top) / (bottom - top) for y in heights]
    assert read == pytest.approx([100 * run.history["val_accuracy"].iloc[-1] for run in tuner.runs.values()], abs=0.02)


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
    """An IPython shell, whose `findings` are those that it has been sent."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.findings = []
    monkeypatch.setattr(shell.display_pub, "publish", lambda data, **_: shell.findings.append(data.get("text/html")))
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def test_the_findings_in_the_cell_follow_every_change(shell, tuner):
    shell.user_ns["tuner"] = tuner
    shell.run_cell("tuner")
    train(tuner)
    assert "cubic to 80%" in shell.findings[-1]
    row(tuner, "run 1").label.value = "mine"
    assert "Code for mine" in shell.findings[-1]
    row(tuner, "mine").remove.click()
    assert "cubic to 80%" not in shell.findings[-1]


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
