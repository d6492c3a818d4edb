"""Finds samples that are overlapping windows of one recording: the end of one is the start of another.

Each time step is hashed to one word. Two searches then look for each window's successor. One tries the next row, and
is convinced by how many rows agree on one stride. The other looks in all rows, in any order, and needs an overlap that
is too long to be chance. Both count only changes of value as evidence, so silence and blank borders link nothing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench._data.inputs import row_chunks
from workbench._data.splitting.hashing import Hashes, hash_rows, hash_weights, mix_bits
from workbench._data.splitting.rescaled_windows import rescaled_overlaps

Rows = NDArray[np.intp]

_MAX_CHANNELS = 16
_SAMPLED_CHANNELS = 4
_PROBE_VALUES = 1 << 17
_GATHERED_VALUES = 1 << 20
_MIN_LINKS = 8
_STRIDE_SHARE = 0.4  # Recordings of two windows each link half of the rows to the next.
_ANCHOR_LENGTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48)
_ANCHOR_BITS = 7
_CERTAIN_BITS = 128
_LINKED_SHARE = 0.2
_MAX_CANDIDATES = 4


class Chains(NamedTuple):
    """Each window's `chain`, which it shares with all that it overlaps, and its `start`. All are `span` steps long."""

    chain: Rows
    start: Rows
    span: int


class _Links(NamedTuple):
    """Window `later[i]` starts `shift[i]` steps after window `earlier[i]`."""

    earlier: Rows
    later: Rows
    shift: Rows

    def select(self, which: NDArray[np.bool_]) -> "_Links":
        return _Links(self.earlier[which], self.later[which], self.shift[which])


@dataclass(frozen=True)
class _Windows:
    """Some rows of `x`, read with time along `axis`. Of a flat sample, `columns` may be the only ones to be read."""

    x: Any
    rows: Rows
    axis: int = 1
    columns: Sequence[int] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def span(self) -> int:
        return int(self.x.shape[self.axis] if self.columns is None else len(self.columns))

    def _values(self, which: Rows | slice) -> NDArray[Any]:
        values: NDArray[Any] = self.x[self.rows[which]]
        return values.swapaxes(1, self.axis) if self.columns is None else values[:, self.columns]

    def steps(self, which: Rows | slice) -> Hashes:
        """A hash of each time step of those windows."""
        return hash_rows(self._values(which), 2)

    def sampled_channels(self, which: Rows) -> NDArray[Any]:
        values = self._values(which).reshape(len(which), self.span, -1)
        return values[:, :, :: -(-values.shape[2] // _SAMPLED_CHANNELS)]

    def chunks(self, count: int) -> Iterator[slice]:
        """Slices of `count` windows. They are small, since each value becomes several words."""
        return row_chunks((count, max(8 * self.span, math.prod(self.x.shape[1:]))))


def find_chains(x: Any, rows: Rows, series: Sequence[Sequence[int]] = ()) -> Chains | None:
    """The chains among those distinct rows of `x`, or None. Each of `series` lists columns that may be lags."""
    # Among n windows, 8 * sqrt(n) drawn at random hold dozens of overlapping pairs, so the rest need not be read.
    size = math.prod(x.shape[1:])
    count = min(len(rows), max(8 * math.isqrt(len(rows)), _PROBE_VALUES // 2 // size))
    probed = x
    probe = rows[np.sort(np.random.default_rng(0).choice(len(rows), count, replace=False))]
    if count * size <= _GATHERED_VALUES:  # Scattered rows are slow to read again and again.
        probed = x[probe]
        probe = np.arange(count)
    for windows in _time_layouts(x, rows, series):
        found = [_links_in_order(windows)]
        if (
            found[0] is not None
            or _links_in_any_order(replace(windows, x=probed, rows=probe), count / len(rows)) is not None
        ):
            found.insert(0, _links_in_any_order(windows))
        if links := [result for result in found if result is not None]:
            chains = _chains(links, len(rows), windows.span)
            if (chains.chain != np.arange(len(rows))).any():
                return chains
    for windows in _time_layouts(x, rows, series):
        if overlaps := rescaled_overlaps(windows.sampled_channels, len(rows), windows.span):
            earlier, stride = overlaps
            return _chains([_Links(earlier, earlier + 1, np.full(len(earlier), stride))], len(rows), windows.span)
    return None


def _time_layouts(x: Any, rows: Rows, series: Sequence[Sequence[int]]) -> Iterator[_Windows]:
    """The ways in which time may run through a sample, the likeliest first."""
    layouts = [_Windows(x, rows, axis) for axis in range(1, min(x.ndim, 4)) if axis < 3 or 1 in x.shape[1:3]]
    if x.ndim == 2:
        # Channels may lie one after another, and other inputs may come before or after the lags.
        width = x.shape[1]
        blocks = [range(width // count) for count in range(2, _MAX_CHANNELS + 1) if count == 2 or width % count == 0]
        choices = dict.fromkeys(map(tuple, (*series, *blocks, range(width // 2, width))))
        layouts += [_Windows(x, rows, 1, columns) for columns in choices if len(columns) < width]
    return (layout for layout in layouts if layout.span > 2 and len(rows) > 3)


def _changes_before(steps: Hashes) -> NDArray[np.int32]:
    """For each step, how many times the value has changed up to it."""
    counts = np.zeros(steps.shape, np.int32)
    np.cumsum(steps[:, 1:] != steps[:, :-1], axis=1, out=counts[:, 1:])
    return counts


def _overlaps(earlier: Hashes, later: Hashes) -> NDArray[np.bool_]:
    """For each pair and each shift, whether the windows then agree, on steps that are not all the same."""
    weights = hash_weights(earlier.shape[1])
    ends = np.cumsum((earlier * weights)[:, ::-1], axis=1)[:, ::-1]
    starts = np.cumsum(later * weights, axis=1)[:, ::-1]
    return np.asarray((ends == starts * weights) & (_changes_before(later)[:, ::-1] > 0))


def _links_in_order(windows: _Windows) -> _Links | None:
    """The links between neighbouring rows, if many of them overlap at one stride, forwards or backwards."""
    count = min(len(windows) - 1, max(64, min(512, _PROBE_VALUES // math.prod(windows.x.shape[1:]))))
    rng = np.random.default_rng(0)
    probe = rng.choice(len(windows) - 1, count, replace=False)
    pair = windows.steps(probe), windows.steps(probe + 1)
    for first in (0, 1):
        earlier = pair[first]
        later = pair[1 - first]
        # A lone event that only moves, as the 1 of a one-hot row does, is no evidence.
        changes = _changes_before(earlier)
        later_changes = _changes_before(later)
        is_informative = (changes > 0) | (later_changes[:, ::-1] < later_changes[:, -1:])
        votes = (_overlaps(earlier, later) & is_informative).sum(axis=0)
        by_chance = (_overlaps(earlier, np.roll(later, 1, axis=0)) & is_informative).sum(axis=0)
        enough = np.maximum(_STRIDE_SHARE * count, 2 * by_chance + min(_MIN_LINKS, max(3, count)))
        if (strides := np.flatnonzero(votes[1:] >= enough[1:]) + 1).size:
            rows = np.arange(len(windows) - 1)
            links = _Links(rows + first, rows + 1 - first, np.full(len(rows), strides[0]))
            agree = [
                _overlaps(windows.steps(links.earlier[part]), windows.steps(links.later[part]))[:, strides[0]]
                for part in windows.chunks(len(rows))
            ]
            return links.select(np.concatenate(agree))
    return None


class _Changes:
    """The places where some windows change their value, row by row."""

    def __init__(self, steps: Hashes) -> None:
        self.row, self.place = np.nonzero(steps[:, 1:] != steps[:, :-1])
        self.kind = mix_bits(steps[self.row, self.place] * np.uint64(3) + steps[self.row, self.place + 1])
        self.counts = np.bincount(self.row, minlength=len(steps))
        self.firsts = np.cumsum(self.counts) - self.counts
        self._timed = mix_bits(self.kind + np.diff(self.place, prepend=0).astype(np.uint64))

    def anchors(self, starts: Rows, length: int) -> Hashes:
        """A hash of `length` changes from each of `starts` on, and of the times between them."""
        anchors = self.kind[starts]
        for offset in range(1, length):
            anchors = anchors * np.uint64(0x100000001B3) + self._timed[starts + offset]
        return anchors


def _anchor_length(windows: _Windows) -> tuple[int, int, float] | None:
    """The anchor's length in changes, the count of anchors that still collide by chance, and the bits in a change.

    An anchor is a hash of a window's first changes, and is just long enough to tell the windows' starts apart.
    """
    heads: dict[int, list[Hashes]] = {length: [] for length in _ANCHOR_LENGTHS if length < windows.span}
    kinds = np.empty(0, np.uint64)
    for part in windows.chunks(len(windows)):
        changes = _Changes(windows.steps(part))
        kinds = max(kinds, changes.kind[:_PROBE_VALUES], key=len)
        for length, found in heads.items():
            anchors = np.zeros(len(changes.counts), np.uint64)
            anchors[changes.counts >= length] = changes.anchors(changes.firsts[changes.counts >= length], length)
            found.append(anchors)
    if len(kinds) == 0:
        return None
    frequencies = np.unique(kinds, return_counts=True)[1] / len(kinds)
    bits = -math.log2(np.square(frequencies).sum())
    anchors_by_length = list(map(np.concatenate, heads.values()))
    for index, (length, anchors) in enumerate(zip(heads, anchors_by_length, strict=True)):
        # Windows that begin in one silence agree at every length. Only what a longer anchor tells apart is chance.
        next_lengths = anchors_by_length[index + 1 : index + 4]
        longer = [(long[long > 0], anchors[long > 0]) for long in next_lengths if long.any()]
        if length * bits >= _ANCHOR_BITS and longer:
            by_chance = max(_distinct_count(long) - _distinct_count(short) for long, short in longer)
            if by_chance <= len(longer[0][0]) // 1000:
                return length, by_chance, bits
    return None


def _distinct_count(hashes: Hashes) -> int:
    return int(np.count_nonzero(np.diff(np.sort(hashes))))


def _links_in_any_order(windows: _Windows, drawn_share: float = 1) -> _Links | None:
    """For each window the nearest later one, found by the first changes of that one, if more than chance would give.

    Short overlaps count only if many windows have one. The windows may be a `drawn_share` of all, and then link less.
    """
    if (found := _anchor_length(windows)) is None:
        return None
    length, by_chance, bits = found
    heads = []
    for part in windows.chunks(len(windows)):
        changes = _Changes(windows.steps(part))
        firsts = changes.firsts[changes.counts >= length]
        heads.append((changes.anchors(firsts, length), changes.row[firsts] + part.start, changes.place[firsts]))
    anchors, rows, places = map(np.concatenate, zip(*heads, strict=True))
    if len(anchors) == 0:
        return None
    order = np.lexsort((places, anchors))  # Of windows with one anchor, the latest stands for all.
    anchors = anchors[order]
    rows = rows[order]
    places = places[order]
    # A table of the anchors' leading bits spares most of the binary searches.
    may_be_head = np.zeros(1 << (6 + len(anchors).bit_length()), bool)
    spare_bits = np.uint64(65 - len(may_be_head).bit_length())
    may_be_head[anchors >> spare_bits] = True
    links = []
    for part in windows.chunks(len(windows)):
        steps = windows.steps(part)
        changes = _Changes(steps)
        starts = np.flatnonzero(np.arange(len(changes.row)) + length <= (changes.firsts + changes.counts)[changes.row])
        seen_anchors = changes.anchors(starts, length)
        may_match = may_be_head[seen_anchors >> spare_bits]
        starts = starts[may_match]
        seen_anchors = seen_anchors[may_match]
        index = np.searchsorted(anchors, seen_anchors).clip(max=len(anchors) - 1)
        candidates = _Links(changes.row[starts], rows[index], changes.place[starts] - places[index])
        is_match = (anchors[index] == seen_anchors) & (candidates.shift > 0)
        for (earlier, later, shift), is_certain in _confirmed(windows, steps, candidates.select(is_match), bits):
            links.append((earlier + part.start, later, shift, is_certain))
    if not links:
        return None
    *columns, is_certain = map(np.concatenate, zip(*links, strict=True))
    min_links = min(_MIN_LINKS, len(windows) // 2)
    if len(is_certain) > max(min_links + 8 * by_chance, _LINKED_SHARE * drawn_share * len(windows)):
        return _Links(*columns)
    return _Links(*columns).select(is_certain) if is_certain.sum() > min_links else None


def _confirmed(
    windows: _Windows, steps: Hashes, candidates: _Links, bits: float
) -> Iterator[tuple[_Links, NDArray[np.bool_]]]:
    """The first candidate of each row of `steps` whose whole overlap agrees, and whether that alone is proof."""
    for _ in range(_MAX_CANDIDATES):
        is_first = np.diff(candidates.earlier, prepend=-1) > 0
        tried = candidates.select(is_first)
        earlier, later, shift = tried
        if len(earlier) == 0:
            return
        one = steps[earlier]
        other = windows.steps(later)
        pairs = np.arange(len(earlier))
        changes = _changes_before(one)
        other_changes = _changes_before(other)
        shared = other_changes[pairs, -1 - shift]
        is_certain = shared * bits >= _CERTAIN_BITS
        # A small shape that lies elsewhere on a blank ground is another sample.
        is_informative = (changes[pairs, shift] > 0) | (shared < other_changes[:, -1]) | is_certain
        agree = _overlaps(one, other)[pairs, shift] & is_informative
        yield tried.select(agree), is_certain[agree]
        candidates = candidates.select(~is_first & ~np.isin(candidates.earlier, earlier[agree]))


def _chains(found: Sequence[_Links], count: int, span: int) -> Chains:
    """Follow each window's successors to the last, doubling the reach each time."""
    successor = np.arange(count)
    distance = np.zeros(count, np.intp)
    for links in found:
        successor[links.earlier] = links.later
        distance[links.earlier] = links.shift
    last = successor
    for _ in range(count.bit_length()):
        distance = distance + distance[last]
        last = last[last]
    # A signal that is exactly periodic links in a circle. Any recording of it would have the same windows.
    is_periodic = successor[last] != last
    return Chains(np.where(is_periodic, np.arange(count), last), np.where(is_periodic, 0, -distance), span)
