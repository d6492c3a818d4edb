"""The text of progress reports, which the terminal and the notebook widget share."""

import math

from workbench._network.metrics import is_share
from workbench._progress.study_report import StudyReport
from workbench._training.reports import BatchReport, SuperbatchReport, metrics_in

COMPILING = "Compiling kernels for this machine; later runs load them from the cache."
COLUMNS = ("superbatch", "time", "loss", "val_loss", "val_acc", "sparsity", "samples/s", "total", "left")
METRICS_AT = COLUMNS.index("sparsity")
UNKNOWN = "-"


def short_time(seconds: float) -> str:
    """A duration to about three digits.

    >>> short_time(0.042), short_time(12.34), short_time(754.0), short_time(7500.0)
    ('0.04s', '12.3s', '12m34s', '2h05m')
    """
    if not math.isfinite(seconds):
        return UNKNOWN
    if seconds < 100:
        return f"{seconds:.2f}s" if seconds < 10 else f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def clock_time(seconds: float) -> str:
    """A duration as hours, minutes and seconds.

    >>> clock_time(3725.2)
    '1h 02m 05s'
    """
    if not math.isfinite(seconds):
        return UNKNOWN
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}h {minutes % 60:02}m {rest:02}s"


def share_done(report: BatchReport) -> float:
    return report.batches_done / max(report.batches, 1)


def batch_parts(report: BatchReport, superbatches: int) -> tuple[str, str, str]:
    """Three pieces of text: the superbatch, its percentage, and its batches, speed and time left."""
    details = f"{report.batches_done:,}/{report.batches:,} batches"
    # The very first batch is timed with the loading of the kernels, and would promise a wait of minutes.
    if report.samples_per_second > 0 and (report.superbatch, report.batches_done) > (1, 1):
        details += f"  {_speed_text(report.samples_per_second)} samples/s  {short_time(report.seconds_left)} left"
    return f"superbatch {report.superbatch}/{superbatches}", f"{math.floor(100 * share_done(report))}%", details


def columns_of(report: SuperbatchReport) -> tuple[str, ...]:
    names = (f"val_{' '.join(name.split())}" for name in metrics_in(report))
    return (*COLUMNS[:METRICS_AT], *names, *COLUMNS[METRICS_AT:])


def metric_text(name: str, value: float) -> str:
    if math.isnan(value):
        return UNKNOWN
    return f"{value:.2%}" if is_share(name) else f"{'-' * (value < 0)}{_loss_text(abs(value))}"


def superbatch_cells(report: SuperbatchReport, superbatches: int) -> tuple[str, ...]:
    """One cell for each of `columns_of` the report."""
    return (
        f"{report.superbatch}/{superbatches}",
        short_time(report.seconds),
        _loss_text(report.loss),
        _loss_text(report.val_loss),
        *(metric_text(*score) for score in ({"accuracy": report.val_accuracy} | metrics_in(report)).items()),
        f"{report.sparsity:.2%}",
        _speed_text(report.samples_per_second),
        short_time(report.total_seconds),
        clock_time(report.seconds_left),
    )


def closing_line(status: str, error: BaseException | None) -> str:
    """The last line of a run's progress, which says how it ended."""
    if error is not None:
        return f"Failed: {type(error).__name__}: {error}"
    if status == "interrupted":
        return "Interrupted. wb.interrupted() gives this run, and its resume() goes on."
    return f"{status.capitalize()}."


def _loss_text(value: float) -> str:
    # A regression's loss is in the target's units, squared: it can be of any size.
    if 1e-3 <= value < 100 or value == 0:
        return f"{value:.4f}"
    return f"{value:.2e}".replace("e+0", "e").replace("e-0", "e-")


def _speed_text(samples_per_second: float) -> str:
    return f"{samples_per_second:,.0f}" if math.isfinite(samples_per_second) else UNKNOWN


def study_line(title: str, report: StudyReport, status: str = "running") -> str:
    """A study's progress in one line."""
    parts = [f"{title}{'' if status == 'running' else f' {status}'}: {report.runs_done}/{report.runs} runs"]
    if report.failed:
        parts.append(f"{report.failed} failed")
    parts.append(f"{clock_time(report.total_seconds)} elapsed")
    if status == "running":
        if report.seconds_left is not None:
            parts.append(f"{clock_time(report.seconds_left)} left")
        if report.label is not None:
            parts.append(f"last: {report.label!r}, seed {report.seed}")
    return ", ".join(parts)
