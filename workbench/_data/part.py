"""One part of a data set: its training, validation or test rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.inputs import checked_inputs, engine_ready, is_mapped, row_chunks
from workbench._data.mapped import MappedRows, portable, source_and_rows
from workbench._data.targets import checked_labels


@dataclass(frozen=True, eq=False)
class Samples:
    """Rows of `source`, named by index so that splitting a memory-mapped array copies nothing.

    `targets` is aligned with `rows`: int32 class indices (n,), or float32 values (n, outputs).
    """

    source: NDArray[Any]
    rows: NDArray[np.int64]
    targets: NDArray[Any]

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(eq=False)
class Part:
    """Inputs and the user's labels. `rows` picks from a mapped `source`; None means all of it."""

    source: NDArray[Any]
    labels: NDArray[Any]
    rows: NDArray[np.int64] | None = None

    def __post_init__(self) -> None:
        self.source, self.labels = _read_only(self.source), _read_only(self.labels)

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (portable(self.source), self.labels, self.rows)

    @property
    def pair(self) -> tuple[Any, NDArray[Any]]:
        return (self.source if self.rows is None else MappedRows(self.source, self.rows)), self.labels

    @property
    def source_rows(self) -> NDArray[np.int64]:
        return np.arange(len(self.source), dtype=np.int64) if self.rows is None else self.rows

    def take(self, rows: NDArray[np.int64]) -> "Part":
        """Those rows: a copy, unless they are on disk."""
        if is_mapped(self.source):
            return Part(self.source, self.labels[rows], self.source_rows[rows])
        return Part(self.source[rows], self.labels[rows])

    def snapshot(self) -> "Part":
        """The same rows, safe from later edits to the user's arrays in memory."""
        return Part(self.source if is_mapped(self.source) else self.source.copy(), self.labels.copy(), self.rows)

    def add_inputs_to(self, digest: Any) -> None:
        """Hash the inputs as the engine sees them, so that layout and storage do not matter."""
        x, _ = self.pair
        digest.update(repr((x.shape, bool(x.dtype == np.uint8))).encode())
        for rows in row_chunks(x.shape):
            digest.update(engine_ready(x[rows]).data)


def checked_part(x: Any, y: Any, x_name: str, y_name: str) -> Part:
    """A part over the user's arrays, which it may share: follow with `take` or `snapshot`."""
    source, rows = source_and_rows(x) if isinstance(x, MappedRows) else (checked_inputs(x, x_name), None)
    count = len(source if rows is None else rows)
    if count == 0 or source.size == 0:
        raise ValueError(f"{x_name} must not be empty, but has shape {source.shape}")
    if source.ndim < 2:
        raise ValueError(
            f"{x_name} must have shape (samples, ...) with at least two axes, not {source.shape}; "
            "for a single feature pass x.reshape(-1, 1)"
        )
    labels = checked_labels(y, y_name)
    if len(labels) != count:
        raise ValueError(f"{x_name} has {count} rows but {y_name} has {len(labels)}; they must have as many")
    return Part(source, labels, rows)


def checked_pair(pair: Any, name: str, like: Part) -> Part:
    """The user's own validation or test set, which must be shaped like the training set."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        allowed = "a share between 0 and 1 or an (x, y) pair" if name == "validation" else "an (x, y) pair or None"
        raise TypeError(f"{name} must be {allowed}, not {pair!r:.60}")
    part = checked_part(pair[0], pair[1], f"{name} x", f"{name} y")
    if part.source.shape[1:] != like.source.shape[1:]:
        raise ValueError(
            f"{name} x must have samples of shape {like.source.shape[1:]}, as x has, not {part.source.shape[1:]}"
        )
    if part.labels[0].size != like.labels[0].size:
        raise ValueError(f"{name} y must have {like.labels[0].size} columns, as y has, not {part.labels[0].size}")
    return part.snapshot()


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view
