"""The parts of a data set (its training, validation and test rows), and the seeded, stratified split between two."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.goal import by_name
from workbench._data.inputs import checked_inputs, engine_ready, is_mapped, row_chunks
from workbench._data.mapped import MappedRows, portable
from workbench._data.tables.table import TableRows
from workbench._data.targets import MULTILABEL, REGRESSION, checked_labels, encode_targets, find_classes, label_marks

_REGRESSION_STRATA = 10


@dataclass(frozen=True, eq=False)
class Samples:
    """Rows of `source`, named by index so that splitting a memory-mapped array copies nothing.

    `targets` is aligned with `rows`: int32 classes (n,), boolean labels (n, labels), or float32 values (n, *outputs).
    """

    source: NDArray[Any]
    rows: NDArray[np.int64]
    targets: NDArray[Any]

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(eq=False)
class Part:
    """Inputs and the user's labels. `rows` picks from a mapped `source`; None means all of it.

    `cells` are the rows of a table that the inputs were encoded from.
    """

    source: NDArray[Any]
    labels: NDArray[Any]
    rows: NDArray[np.int64] | None = None
    cells: TableRows | None = None

    def __post_init__(self) -> None:
        self.source, self.labels = _read_only(self.source), _read_only(self.labels)

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (portable(self.source), self.labels, self.rows, self.cells)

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
        return Part(self.source[rows], self.labels[rows], cells=self.cells and self.cells.take(rows))

    def snapshot(self) -> "Part":
        """The same rows, safe from later edits to the user's arrays in memory."""
        return Part(self.source if is_mapped(self.source) else self.source.copy(), self.labels.copy(), self.rows)

    def add_inputs_to(self, digest: Any) -> None:
        """Hash the inputs as the engine sees them, so that layout and storage do not matter."""
        x, _ = self.pair
        digest.update(repr((x.shape, bool(x.dtype == np.uint8))).encode())
        for rows in row_chunks(x.shape):
            digest.update(engine_ready(x[rows]).data)


def unlabelled(x: NDArray[Any]) -> Samples:
    return Samples(x, np.arange(len(x)), np.zeros(len(x), np.float32))


def checked_part(x: Any, y: Any, x_name: str, y_name: str) -> Part:
    """A part over the user's arrays, which it may share: follow with `take` or `snapshot`."""
    source, rows = (x._source, x._rows) if isinstance(x, MappedRows) else (checked_inputs(x, x_name), None)  # noqa: SLF001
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


def checked_pair(pair: Any, name: str, like: Part, columns: Sequence[str] | None) -> Part:
    """The user's own validation or test set, which must be shaped like the training set."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        allowed = "a share between 0 and 1 or an (x, y) pair" if name == "validation" else "an (x, y) pair or None"
        raise TypeError(f"{name} must be {allowed}, not {pair!r:.60}")
    part = checked_part(pair[0], by_name(pair[1], columns), f"{name} x", f"{name} y")
    if part.source.shape[1:] != like.source.shape[1:]:
        raise ValueError(
            f"{name} x must have samples of shape {like.source.shape[1:]}, as x has, not {part.source.shape[1:]}"
        )
    return with_labels_like(part, like.labels, name).snapshot()


def with_labels_like(part: Part, labels: NDArray[Any], name: str) -> Part:
    given, wanted = (it.shape[1:] or (1,) for it in (part.labels, labels))
    if given != wanted:
        wanted_size, given_size = (" x ".join(map(str, shape)) for shape in (wanted, given))
        raise ValueError(f"{name} y must have {wanted_size} columns, as y has, not {given_size}")
    return part


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


def is_share(validation: object) -> bool:
    """Whether `validation` asks for a split, rather than being data. A share out of range is refused."""
    if isinstance(validation, bool) or not isinstance(validation, numbers.Real):
        return False
    if not 0 < float(validation) < 1:
        raise ValueError(f"validation ({validation}) must be a share above 0 and below 1, or an (x, y) pair")
    return True


def split_rows(
    labels: NDArray[Any], name: str, task: str, share: float, seed: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Training and validation rows, each ascending. Every class keeps at least one training row."""
    if task == MULTILABEL:
        strata = _rarest_labels(label_marks(labels, name))
    else:
        strata = _strata(encode_targets(labels, None if task == REGRESSION else find_classes([(name, labels)]), name))
    counts = np.bincount(strata)
    quotas = _quotas(counts, max(1, round(share * len(strata))))
    if quotas.sum() == 0:
        raise ValueError(
            f"{len(strata)} rows are too few to set validation={share} aside and still train on every class; "
            "pass more rows, or a validation set of your own"
        )
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    rank_in_stratum = np.arange(len(strata)) - np.repeat(np.cumsum(counts) - counts, counts)
    held_out = np.zeros(len(strata), dtype=bool)
    held_out[by_stratum] = rank_in_stratum < np.repeat(quotas, counts)
    return np.flatnonzero(~held_out).astype(np.int64), np.flatnonzero(held_out).astype(np.int64)


def _rarest_labels(marks: NDArray[np.bool_]) -> NDArray[np.intp]:
    """For each row, the rank by rarity of the rarest label that it has; a row with none comes last."""
    by_rarity = marks[:, np.argsort(marks.sum(axis=0), kind="stable")]
    return np.asarray(np.where(marks.any(axis=1), by_rarity.argmax(axis=1), marks.shape[1]))


def _strata(targets: NDArray[Any]) -> NDArray[Any]:
    """Classes, or for regression the quantile bins of the first output."""
    if targets.ndim > 1:
        bins = int(np.clip(len(targets) // 20, 1, _REGRESSION_STRATA))
        first = targets.reshape(len(targets), -1)[:, 0].astype(np.float64)
        targets = np.searchsorted(np.quantile(first, np.arange(1, bins) / bins), first)
    return targets.astype(np.min_scalar_type(targets.max()))  # NumPy sorts narrow integers in linear time


def _quotas(counts: NDArray[Any], wanted: int) -> NDArray[np.int64]:
    """Share `wanted` rows among the strata by largest remainder."""
    spare = np.maximum(counts - 1, 0)
    exact = counts * wanted / counts.sum()
    quotas: NDArray[np.int64] = np.minimum(exact.astype(np.int64), spare)
    while (short := min(wanted, spare.sum()) - quotas.sum()) > 0:
        open_strata = np.flatnonzero(quotas < spare)
        quotas[open_strata[np.argsort((quotas - exact)[open_strata], kind="stable")[:short]]] += 1
    return quotas
