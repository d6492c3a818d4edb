"""Dataset.from_csv on a million rows and 20 columns, beside pandas.read_csv, and how it grows from a tenth of that."""

import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import workbench as wb
from benchmarks.report import figure

# Ten times the rows should cost ten times as much; the margin is for caches, which favour the smaller file.
_MOST_GROWTH = 13


def run(quick: bool) -> None:
    rows, repeats = (5_000, 1) if quick else (1_000_000, 3)
    with tempfile.TemporaryDirectory() as folder:
        large, small = _write(Path(folder), rows), _write(Path(folder), rows // 10)
        jobs = [(_pandas, large), (_ours, large), (_ours, small)]
        rounds = [[_in_new_process(_seconds, *job) for job in jobs] for _ in range(repeats)]
        peer, ours, ours_small = map(statistics.median, zip(*rounds, strict=True))
        memory, memory_small = (_in_new_process(_peak_bytes, _ours, path) for path in (large, small))
        figure(f"pandas.read_csv, {rows:,} rows of 20 columns", peer, "s", note=f"{large.stat().st_size / 1e6:.0f} MB")
    figure("Dataset.from_csv, with the split and the encoding", ours, "s")
    figure("from_csv / read_csv", ours / peer, "x", at_most=3)
    figure("from_csv, peak memory", memory / 1e6, "MB")
    figure("time, against a tenth of the rows", ours / ours_small, "x", at_most=_MOST_GROWTH)
    figure("peak memory, against a tenth of the rows", memory / max(memory_small, 1), "x", at_most=_MOST_GROWTH)


def _write(folder: Path, rows: int) -> Path:
    """Twelve columns of decimals (two with gaps), four of counts, three of categories and a label."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"measure_{column}": rng.normal(50, 20, rows).round(4) for column in range(12)})
    for column in range(4):
        frame[f"count_{column}"] = rng.integers(1000, size=rows)
    for column in range(3):
        frame[f"kind_{column}"] = rng.choice(["north", "south", "east", "west", "centre"], rows)
    frame.loc[rng.random(rows) < 0.02, ["measure_0", "measure_1"]] = np.nan
    frame["label"] = rng.choice(["low", "middle", "high"], rows)
    frame.to_csv(path := folder / f"{rows}.csv", index=False)
    return path


def _pandas(path: Path) -> object:
    return pd.read_csv(path)


def _ours(path: Path) -> object:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Filled")
        return wb.Dataset.from_csv(path, "label")


def _in_new_process(measure: Callable[..., float], read: Callable[[Path], object], path: Path) -> float:
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=wb.datasets.breast_cancer) as pool:  # for the imports
        return pool.submit(measure, read, path).result()


def _seconds(read: Callable[[Path], object], path: Path) -> float:
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


def _peak_bytes(read: Callable[[Path], object], path: Path) -> float:
    """The most resident memory added during the call, sampled every millisecond."""
    process, worker = psutil.Process(), threading.Thread(target=read, args=(path,))
    before = peak = process.memory_info().rss
    worker.start()
    while worker.is_alive():
        peak = max(peak, process.memory_info().rss)
        worker.join(0.001)
    return float(peak - before)
