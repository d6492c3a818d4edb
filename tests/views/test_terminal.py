import io
import math
import re
from dataclasses import replace

import pytest
import rich.console

import workbench as wb
from workbench._progress import terminal
from workbench._progress.terminal import TerminalView

BATCH = wb.BatchReport(superbatch=3, batches_done=117, batches=468, samples_per_second=250_000.0, seconds_left=1.5)
SUPERBATCH = wb.SuperbatchReport(
    superbatch=3,
    step=1404,
    loss=0.43219,
    val_loss=0.5,
    val_accuracy=0.8425,
    sparsity=0.95,
    target_sparsity=0.95,
    lr=1e-3,
    seconds=0.25,
    samples_per_second=1_250_000.0,
    total_seconds=12.34,
    seconds_left=3725.0,
)
ROW = "3/10 0.25s 0.4322 0.5000 84.25% 95.00% 1,250,000 12.3s 1h 02m 05s"
LINE = "superbatch 3/10 25% 117/468 batches 250,000 samples/s 1.50s left"
ESCAPE_CODE = re.compile(r"\x1b\[[\d;]*[mK]")


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def ordinary_terminal(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(rich.console, "detect_legacy_windows", lambda: False)
    yield
    wb.set_palette("default")


def written(stream, *reports):
    view = TerminalView(10, stream)
    for report in reports:
        view(report)
    return stream.getvalue()


def visible(text):
    """The lines that a terminal is left showing, with runs of spaces squeezed."""
    return [" ".join(ESCAPE_CODE.sub("", line.rpartition("\r")[2]).split()) for line in text.split("\n")]


def test_a_pipe_gets_plain_lines_with_every_figure():
    text = written(io.StringIO(), BATCH, SUPERBATCH)
    assert not set(text) & {"\x1b", "\r"}
    assert visible(text) == [LINE, "superbatch time loss val_loss val_acc sparsity samples/s total left", ROW, ""]
    assert max(map(len, text.splitlines())) < 80


def test_a_pipe_gets_a_batch_line_only_every_few_seconds(monkeypatch):
    stream = io.StringIO()
    view = TerminalView(10, stream)
    for second in range(12):
        monkeypatch.setattr(terminal.time, "monotonic", lambda now=second: now)
        view(replace(BATCH, batches_done=second))
    assert re.findall(r"(\d+)/468", stream.getvalue()) == ["0", "5", "10"]


def test_a_terminal_gets_a_coloured_line_that_rewrites_itself():
    text = written(Screen(), replace(BATCH, batches_done=1), BATCH)
    assert "\x1b[36m" in text
    assert visible(text) == [LINE]


def test_a_row_takes_the_place_of_the_running_line():
    assert visible(written(Screen(), SUPERBATCH, BATCH, SUPERBATCH))[1:] == [ROW, ROW, ""]


@pytest.mark.parametrize(("name", "value"), [("NO_COLOR", "1"), ("TERM", "dumb")])
def test_colour_can_be_turned_off(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert written(Screen(), BATCH, SUPERBATCH) == written(io.StringIO(), BATCH, SUPERBATCH)


@pytest.mark.parametrize("columns", [5, 30, 60, 100, 200])
def test_the_running_line_never_wraps(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    assert 0 < len(ESCAPE_CODE.sub("", written(Screen(), BATCH)).lstrip("\r")) < columns


@pytest.mark.parametrize(("done", "speed"), [(0, 0.0), (1, 5.0), (2, math.nan)])
def test_the_first_batch_has_no_speed_yet(done, speed):
    first = wb.BatchReport(
        superbatch=1, batches_done=done, batches=468, samples_per_second=speed, seconds_left=math.nan
    )
    assert visible(written(Screen(), first)) == [f"superbatch 1/10 0% {done}/468 batches"]


def test_regression_has_no_accuracy_and_losses_of_any_size():
    report = replace(SUPERBATCH, val_accuracy=math.nan, loss=1.5e9, val_loss=2e-6)
    assert " 1.50e9 2.00e-6 - 95.00% " in visible(written(io.StringIO(), report))[1]


def test_the_colorblind_palette_says_the_same_without_red_or_green():
    usual = written(Screen(), BATCH, SUPERBATCH)
    wb.set_palette("colorblind")
    other = written(Screen(), BATCH, SUPERBATCH)
    assert visible(other) == visible(usual)
    assert re.search(r"\x1b\[3[12]m", usual)
    assert not re.search(r"\x1b\[3[12]m", other)


def test_an_unknown_palette_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'pink'.*'default', 'colorblind'"):
        wb.set_palette("pink")


def test_compiling_is_said_once_and_a_failure_is_named():
    stream = io.StringIO()
    view = TerminalView(10, stream)
    view.compiling()
    view.compiling()
    view.close("failed", ValueError("no good"))
    compiling, failure = stream.getvalue().splitlines()
    assert compiling.startswith("Compiling kernels")
    assert failure == "Failed: ValueError: no good"
