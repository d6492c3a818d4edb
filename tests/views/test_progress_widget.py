import re
import types
from dataclasses import replace

import IPython
import IPython.display

from tests.views.test_terminal import BATCH, LINE, ROW, SUPERBATCH
from workbench._progress import default_views, progress_widget
from workbench._progress.progress_widget import ProgressPanel
from workbench._progress.terminal import TerminalView


def text_of(panel):
    return " ".join(re.sub(r"<[^>]*>", " ", panel.widget.children[-1].value).split())


def test_it_shows_what_the_terminal_does():
    panel = ProgressPanel(10)
    panel(SUPERBATCH)
    panel(BATCH)
    assert text_of(panel).startswith(LINE)
    assert text_of(panel).endswith(ROW)
    assert "width: 25.0%" in panel.widget.children[-1].value


def test_it_keeps_the_last_rows_until_it_is_reset():
    panel = ProgressPanel(10, rows=2)
    for number in (1, 2, 3):
        panel(replace(SUPERBATCH, superbatch=number))
    assert re.findall(r"(\d)/10 0.25s", text_of(panel)) == ["2", "3"]
    panel.reset(4)
    assert "0.25s" not in text_of(panel)
    panel(BATCH)
    assert "superbatch 3/4" in text_of(panel)


def test_it_draws_at_most_ten_batch_reports_a_second(monkeypatch):
    panel, frames = ProgressPanel(10), []
    panel.widget.children[-1].observe(frames.append, "value")
    for tick in range(64):
        monkeypatch.setattr(progress_widget.time, "monotonic", lambda now=tick / 64: now)
        panel(replace(BATCH, batches_done=tick))
    assert len(frames) == 10


def test_an_error_stays_text():
    panel = ProgressPanel(10)
    panel.close("failed", ValueError("<img src=x>"))
    assert "Failed: ValueError: &lt;img src=x&gt;" in text_of(panel)


def test_stop_works_while_the_run_does_and_then_goes_away():
    calls = []
    panel = ProgressPanel(10, stop=lambda: calls.append("stop"))
    panel.widget.children[0].click()
    assert calls == ["stop"]
    panel.close("stopped")
    assert len(panel.widget.children) == 1
    assert text_of(panel).startswith("Stopped")


def test_a_saved_notebook_keeps_the_same_text_whatever_happened():
    panel = ProgressPanel(10)
    panel.compiling()
    assert text_of(panel).startswith("Compiling")
    assert repr(panel.widget) == repr(ProgressPanel(3).widget)


def test_a_finished_run_leaves_its_table_as_text(monkeypatch):
    left = []
    output = types.SimpleNamespace(update=lambda data, raw: left.append(data["text/plain"]))
    monkeypatch.setattr(IPython.display, "display", lambda widget, display_id: output)
    panel = progress_widget.shown(ProgressPanel(10))
    panel(SUPERBATCH)
    panel.close("finished")
    assert " ".join(left[0].split()).endswith(f"{ROW} Finished.")


def test_a_script_and_ipython_in_a_terminal_get_text(monkeypatch):
    for shell in (None, types.SimpleNamespace()):
        monkeypatch.setattr(IPython, "get_ipython", lambda shell=shell: shell)
        assert isinstance(default_views.default_view(10), TerminalView)


def test_a_notebook_gets_the_widget(monkeypatch):
    shown = []
    monkeypatch.setattr(IPython.display, "display", lambda widget, **_: shown.append(widget))
    monkeypatch.setattr(default_views, "in_notebook", lambda: True)
    view = default_views.default_view(10)
    assert shown == [view.widget]
    assert len(view.widget.children) == 1, "a blocking run must show no Stop button"
