"""The seeded, stratified split into training, validation and test rows, which keeps related samples on one side."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._checks import whole_number
from workbench._data.cells import text_of
from workbench._data.duplicates import first_copies, repeat_by_nature
from workbench._data.inputs import as_array
from workbench._data.overlaps import Chains, Rows, find_chains
from workbench._data.part import Part
from workbench._data.targets import MULTILABEL, REGRESSION, encode_targets, find_classes, label_marks
from workbench._forking import cached_property
from workbench._notices import counted, quoted, warn

_TRAIN, _VALIDATION, _TEST, _LEFT_OUT = range(4)
_REGRESSION_STRATA = 10
_LONG_SHARE = 0.4  # of a class: a recording that holds more cannot go to one side whole
_LONG_SPANS = 3
_SPANS_TO_A_STRETCH = 50
_MOST_STRETCHES = 5
_ABSENCE_COST = 0.1
_SEARCH_STEPS = 20_000


class TooFewError(ValueError):
    """The rows or groups cannot fill every part."""


@dataclass(frozen=True)
class Groups:
    """A number for each row's group. If the groups are chains of windows, `chains` has each row's place in its own."""

    of_row: Rows
    is_given: bool = False
    chains: Chains | None = None


class Split(NamedTuple):
    """The rows of each part, ascending. `note` says how groups have decided them, if they have."""

    train: Rows
    validation: Rows
    test: Rows
    note: str = ""


@dataclass(frozen=True)
class SplitOptions:
    """What the user has asked of the split. `validation` and `test` are each a share or data; `test` may be None."""

    validation: Any
    test: Any
    groups: Any
    seed: int

    def splitter(self, labels: NDArray[Any], name: str, task: str) -> "Splitter":
        shares = _share_of(self.validation, "validation"), _share_of(self.test, "test")
        return Splitter(labels, name, task, *shares, whole_number("seed", self.seed))

    def parts(
        self, split: Split, own: Callable[[Rows], Part], other: Callable[[Any, str], Part]
    ) -> tuple[Part, Part, Part | None]:
        """The training, validation and test parts: the `own` part of some rows, or the `other` part of given data."""
        validation = own(split.validation) if len(split.validation) else other(self.validation, "validation")
        test = own(split.test) if len(split.test) else None if self.test is None else other(self.test, "test")
        return own(split.train), validation, test


def _share_of(value: object, name: str) -> float:
    """The share that `validation` or `test` asks for, or 0 if it is data or None. A share out of range is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return 0.0
    if not 0 < float(value) < 1:
        raise ValueError(f"{name} ({value}) must be a share above 0 and below 1, or an (x, y) pair")
    return float(value)


def given_groups(values: Any, count: int) -> Groups:
    """The user's groups, from a value for each of `count` rows."""
    array = as_array(values, "groups")
    if array.ndim == 0:
        raise TypeError(f"groups ({values!r:.60}) must have a value for each sample; only a table has columns to name")
    if array.shape not in ((count,), (count, 1)):
        raise ValueError(f"groups must have one value for each of the {count:,} rows, but has shape {array.shape}")
    array = array.reshape(count)
    if array.dtype.kind in "OT":
        array = np.array([text_of(value) for value in array.tolist()])
        missing = np.isin(array, ("", "None", "nan", "<NA>", "NaT"))
    else:
        missing = array != array  # NaN and NaT
    if missing.any():
        raise ValueError(f"groups must have a value for each row, but groups[{missing.argmax()}] is missing")
    return Groups(np.unique(array, return_inverse=True)[1], is_given=True)


def found_groups(x: Any, series: Sequence[Sequence[int]] = ()) -> Groups | None:
    """The groups of identical samples and overlapping windows, or None if there are neither."""
    firsts = first_copies(x)
    if repeat_by_nature(x, firsts):
        return None
    is_first = firsts == np.arange(len(firsts))
    position = (np.cumsum(is_first) - 1)[firsts]
    if (chains := find_chains(x, np.flatnonzero(is_first), series)) is None:
        return None if is_first.all() else Groups(position)
    return Groups(chains.chain[position], chains=Chains(chains.chain[position], chains.start[position], chains.span))


@dataclass(frozen=True)
class Splitter:
    """Divides the rows that have these labels. Either share may be 0. Every class keeps at least one training row."""

    labels: NDArray[Any]
    name: str
    task: str
    validation: float
    test: float
    seed: int

    def __post_init__(self) -> None:
        if self.validation + self.test >= 1:
            raise ValueError(f"validation ({self.validation}) and test ({self.test}) must leave a share to train on")

    def split(self, groups: Groups | None = None) -> Split:
        if not self.shares:
            return Split(*_rows_by_part(np.full(len(self.labels), _TRAIN, np.int8)))
        strata = self.strata
        rng = np.random.default_rng(self.seed)
        if groups is None or np.bincount(groups.of_row).max() == 1:
            return Split(*_rows_by_part(self._by_rows(strata, rng)))
        sides = self._by_groups(strata, groups, rng)
        is_filled = all((sides == side).any() for side in (_TRAIN, *self.shares))
        if is_filled and (self.task == REGRESSION or np.isin(strata, strata[sides == _TRAIN]).all()):
            self._warn_of_absent_classes(strata, sides)
            return Split(*_rows_by_part(sides), _note(groups, int((sides == _LEFT_OUT).sum())))
        if groups.chains is not None:
            raise self._too_few(
                "the samples are overlapping windows, and their recordings are too short",
                "pass more recordings, a validation set of your own, or groups= that say what belongs together",
            )
        count = counted(len(np.unique(groups.of_row)), "group" if groups.is_given else "distinct sample")
        advice = "pass more groups" if groups.is_given else f"pass groups=range({len(strata)}) to split the copies"
        raise self._too_few(f"the rows have {count}, which is too few", f"{advice}, or a validation set of your own")

    @property
    def shares(self) -> dict[int, float]:
        return {side: share for side, share in ((_VALIDATION, self.validation), (_TEST, self.test)) if share}

    def _too_few(self, cause: str, advice: str) -> TooFewError:
        shares = " and ".join(f"{'test' if side == _TEST else 'validation'}={it}" for side, it in self.shares.items())
        return TooFewError(f"{cause} to set {shares} aside and still train on every class; {advice}")

    @cached_property
    def strata(self) -> NDArray[Any]:
        """Classes, the rank by rarity of each row's rarest label, or a regression's bins by its first output."""
        if self.task == MULTILABEL:
            marks = label_marks(self.labels, self.name)
            by_rarity = marks[:, np.argsort(marks.sum(axis=0), kind="stable")]
            return np.asarray(np.where(marks.any(axis=1), by_rarity.argmax(axis=1), marks.shape[1]))
        if not self.shares and self.task != REGRESSION:  # The other parts may bring the second class.
            return np.unique(self.labels.ravel(), return_inverse=True)[1]
        classes = None if self.task == REGRESSION else find_classes([(self.name, self.labels)])
        targets = encode_targets(self.labels, classes, self.name)
        if classes is None:
            bins = int(np.clip(len(targets) // 20, 1, _REGRESSION_STRATA))
            first = targets.reshape(len(targets), -1)[:, 0].astype(np.float64)
            targets = np.searchsorted(np.quantile(first, np.arange(1, bins) / bins), first)
        return targets.astype(np.min_scalar_type(targets.max()))  # NumPy sorts narrow integers in linear time

    def _by_rows(self, strata: NDArray[Any], rng: np.random.Generator) -> NDArray[np.int8]:
        sides = np.full(len(strata), _TRAIN, np.int8)
        for side, share in self.shares.items():
            free = np.flatnonzero(sides == _TRAIN)
            chosen = _chosen_rows(strata[free], max(1, round(share * len(strata))), rng)
            if len(chosen) == 0:
                raise self._too_few(
                    f"{len(strata)} rows are too few", "pass more rows, or a validation set of your own"
                )
            sides[free[chosen]] = side
        return sides

    def _by_groups(self, strata: NDArray[Any], groups: Groups, rng: np.random.Generator) -> NDArray[np.int8]:
        sides = np.full(len(strata), _TRAIN, np.int8)
        classes = np.zeros(len(strata), np.intp) if self.task == REGRESSION else strata.astype(np.intp)
        is_whole = np.ones(len(strata), bool)
        if groups.chains is not None:
            for rows in _long_chains(groups.chains, classes):
                sides[rows] = _stretches(groups.chains.start[rows], groups.chains.span, classes[rows], self.shares, rng)
                is_whole[rows] = False
        if self.task == REGRESSION:  # A bin needs several groups to give a share of them.
            bins = np.clip(np.count_nonzero(np.bincount(groups.of_row)) // 5, 1, _REGRESSION_STRATA)
            strata = strata.astype(np.intp) * bins // (int(strata.max()) + 1)
        left = 1.0
        for side, share in self.shares.items():
            if (free := np.flatnonzero(is_whole & (sides == _TRAIN))).size:
                chosen = _chosen_groups(
                    groups.of_row[free], strata[free], share / left, rng, any_at_all=side not in sides
                )
                sides[free[chosen]] = side
            left -= share
        return sides

    def _warn_of_absent_classes(self, strata: NDArray[Any], sides: NDArray[np.int8]) -> None:
        if self.task in (REGRESSION, MULTILABEL):
            return
        for side, share in self.shares.items():
            is_absent = np.bincount(strata) * share >= 2
            is_absent[strata[sides == side]] = False
            if is_absent.any():
                labels = quoted(find_classes([(self.name, self.labels)])[is_absent].tolist())
                warn(
                    f"No {'test' if side == _TEST else 'validation'} row has the label {labels}: its samples are "
                    "identical, overlap or share a group, and too few groups have it. The score says nothing of it."
                )


def _rows_by_part(sides: NDArray[np.int8]) -> tuple[Rows, Rows, Rows]:
    return np.flatnonzero(sides == _TRAIN), np.flatnonzero(sides == _VALIDATION), np.flatnonzero(sides == _TEST)


def _note(groups: Groups, left_out: int) -> str:
    if groups.is_given:
        return f"split by {counted(len(np.unique(groups.of_row)), 'group')}"
    if groups.chains is None:
        return "identical samples kept together"
    return "overlapping windows kept together" + (f", {left_out:,} left out at the borders" if left_out else "")


def _chosen_rows(strata: NDArray[Any], wanted: int, rng: np.random.Generator) -> Rows:
    counts = np.bincount(strata)
    shuffled = rng.permutation(len(strata))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    rank_in_stratum = np.arange(len(strata)) - np.repeat(np.cumsum(counts) - counts, counts)
    return by_stratum[rank_in_stratum < np.repeat(_quotas(counts, wanted), counts)]


def _quotas(counts: NDArray[Any], wanted: int) -> NDArray[np.int64]:
    """Share `wanted` rows among the strata by largest remainder."""
    spare = np.maximum(counts - 1, 0)
    exact = counts * wanted / counts.sum()
    quotas: NDArray[np.int64] = np.minimum(exact.astype(np.int64), spare)
    while (short := min(wanted, spare.sum()) - quotas.sum()) > 0:
        open_strata = np.flatnonzero(quotas < spare)
        quotas[open_strata[np.argsort((quotas - exact)[open_strata], kind="stable")[:short]]] += 1
    return quotas


def _chosen_groups(
    groups: Rows, strata: NDArray[Any], share: float, rng: np.random.Generator, *, any_at_all: bool
) -> NDArray[np.bool_]:
    """The rows of whole groups that come near that share of each stratum, and never hold all of one.

    Groups are offered in a random order, and taken if they lower a chi-squared distance from the quotas. Where they
    are few, the best of several orders wins. With `any_at_all`, the first group that may be taken is.
    """
    totals = np.bincount(strata).tolist()
    groups = np.unique(groups, return_inverse=True)[1]
    cells, sizes = np.unique(groups * len(totals) + strata, return_counts=True)
    bounds = np.searchsorted(cells // len(totals), np.arange(groups.max() + 2)).tolist()
    entries = list(zip((cells % len(totals)).tolist(), sizes.tolist(), strict=True))
    contents = [entries[start:stop] for start, stop in pairwise(bounds)]

    def attempt() -> tuple[float, list[int]]:
        taken = [0] * len(totals)
        chosen = list[int]()
        distance = 0.0
        for group in rng.permutation(len(contents)).tolist():
            change = 0.0
            for stratum, size in contents[group]:
                have = taken[stratum]
                total = totals[stratum]
                change += size * (2 * (have - share * total) + size) / total if have + size < total else np.inf
                change -= _ABSENCE_COST * total if have == 0 else 0
            if change < (np.inf if any_at_all and not chosen and len(contents) < _SEARCH_STEPS else 0):
                chosen.append(group)
                distance += change
                for stratum, size in contents[group]:
                    taken[stratum] += size
        return distance, chosen

    _, best = min(attempt() for _ in range(int(np.clip(_SEARCH_STEPS // len(entries), 1, 32))))
    return np.isin(groups, best)


def _long_chains(chains: Chains, classes: Rows) -> list[Rows]:
    """The rows of each recording that holds too much of a class to stay whole, and is long enough to divide."""
    totals = np.bincount(classes)
    cells, sizes = np.unique(chains.chain * len(totals) + classes, return_counts=True)
    large = np.unique(cells[sizes > _LONG_SHARE * totals[cells % len(totals)]] // len(totals))
    recordings = (np.flatnonzero(chains.chain == it) for it in large)
    return [rows for rows in recordings if np.ptp(chains.start[rows]) >= _LONG_SPANS * chains.span]


def _stretches(
    starts: Rows, span: int, classes: Rows, shares: dict[int, float], rng: np.random.Generator
) -> NDArray[np.int8]:
    """The side of each window of one recording: stretches of each class's time, without the windows across a border."""
    stretches = min(int(np.ptp(starts)) // (_SPANS_TO_A_STRETCH * span), _MOST_STRETCHES)
    offset = rng.random() if stretches else 0  # A short recording can afford only the one border that its end has.
    sides = np.full(len(starts), _TRAIN, np.int8)
    for label in np.unique(classes):
        rows = np.flatnonzero(classes == label)
        if np.ptp(starts[rows]) < _LONG_SPANS * span:
            continue
        later = 1 - np.searchsorted(np.sort(starts[rows]), starts[rows], side="right") / len(rows)
        phase = (later * max(stretches, 1) + offset) % 1
        for side, share in reversed(shares.items()):
            sides[rows[(phase >= 0) & (phase < share)]] = side
            phase -= share
    for side in reversed(shares):
        if (held := np.sort(starts[sides == side])).size:
            is_near = np.searchsorted(held, starts + span) > np.searchsorted(held, starts - span, side="right")
            sides[is_near & (sides != side)] = _LEFT_OUT
    return sides
