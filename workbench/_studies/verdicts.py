"""What paired seeds say of two variants, in one sentence. Every study words its verdicts here."""

import math
from collections.abc import Mapping
from statistics import fmean

import numpy as np

from workbench._graph.store import Doubles
from workbench._network.metrics import is_share
from workbench._notices import counted
from workbench._studies.statistics import as_loss, higher_is_better, interval, score_name
from workbench._studies.wording import gap_text, interval_text, number_text, score_title

Scores = Mapping[int, float | None]
"""A variant's score by seed; None where it diverged."""

_UNANIMOUS_SEEDS = 5  # Luck alone puts a variant behind on all of so many seeds once in 32 times.
_CLOSE_SHARE = {True: 0.02, False: 0.05}
"""The share of the baseline's score within which two variants are close, by whether higher is better."""


def compare_in_words(names: tuple[str, str], ours: Scores, theirs: Scores, metric: str) -> str:
    """Say whether the first variant is better, worse or close, or that the seeds are too noisy to tell.

    A plain "is better" or "is worse" always comes with an interval that leaves out equality.
    """
    one, other = names
    pairs = [(score, theirs[seed]) for seed, score in ours.items() if seed in theirs]
    finished = np.array([pair for pair in pairs if None not in pair], float).reshape(-1, 2)
    if len(finished) < len(pairs):
        return _with_divergence(names, pairs, finished, metric)
    if not pairs:
        return f"{one} cannot be compared with {other}: there is no seed on which both have a {score_title(metric)}."
    if len(pairs) == 1:
        gap = gap_text(metric, finished[0, 0] - finished[0, 1])
        return f"{one} has only 1 seed in common with {other} ({score_title(metric)} {gap}), and a verdict takes 2."
    gaps = as_loss(metric, finished[:, 0] - finished[:, 1])
    if not gaps.any():
        return f"{one} has the same {score_title(metric)} as {other} on all {len(gaps)} seeds."
    mean, low, high = interval(gaps)
    side, agreeing = ("worse", int((gaps > 0).sum())) if mean > 0 else ("better", int((gaps < 0).sum()))
    is_unanimous = agreeing == len(gaps)
    tally = f"{side} on {'all' if is_unanimous else f'{agreeing} of'} {len(gaps)} seeds"
    difference = _difference_text(finished, metric)
    if low > 0 or high < 0:
        return f"{one} is {side} than {other} ({difference}; {tally})."
    if is_unanimous and (ratio := _clear_ratio_text(finished, metric)):
        return f"{one} is {side} than {other} ({ratio}; {tally})."
    if is_unanimous and len(gaps) >= _UNANIMOUS_SEEDS:
        return f"{one} is probably {side} than {other} ({difference}; {tally})."
    if (bound := max(-low, high)) <= close_gap(metric, fmean(finished[:, 1])):
        return f"{one} is within {gap_text(metric, _rounded_up(bound, metric), '')} of {other} ({difference}; {tally})."
    if is_unanimous:
        return f"{one} may be {side} than {other} ({difference}; {tally}, which are too few to rule out luck)."
    return f"{one} may be better or worse than {other}: it is too noisy to say ({difference}; {tally})."


def close_gap(metric: str, score: float) -> float:
    """The largest difference from that score that counts as close."""
    return _CLOSE_SHARE[higher_is_better(metric)] * abs(score)


def _with_divergence(
    names: tuple[str, str], pairs: list[tuple[float | None, float | None]], finished: Doubles, metric: str
) -> str:
    """The verdict when some runs diverged. Such a run is worse than any that finished, whatever the others show."""
    one, other = names
    ours, theirs = (scores.count(None) for scores in zip(*pairs, strict=True))
    events = [f"{who} diverged on {count}" for who, count in (("it", ours), (other, theirs)) if count]
    facts = f"of {counted(len(pairs), 'seed')}, {' and '.join(events)}"
    if len(finished) > 1:
        facts += f" (on the other {len(finished)}, {_difference_text(finished, metric)})"
    if ours == theirs:
        return f"{one} may be better or worse than {other}, and it is too noisy to say: {facts}."
    return f"{one} is {'worse' if ours > theirs else 'better'} than {other}: {facts}."


def _clear_ratio_text(pairs: Doubles, metric: str) -> str | None:
    """The ratio of the scores, if a t-test of its logarithm tells it from 1.

    Losses that are 4 to 20 times as high vary too much for a test of their differences.
    """
    if (pairs <= 0).any():
        return None
    logs = interval(np.log(pairs[:, 0] / pairs[:, 1]))
    if logs.low <= 0 <= logs.high:
        return None
    # The end that is nearer to 1 gets enough digits not to read as 1.
    digits = max(3, 1 - math.floor(math.log10(min(abs(logs.low), abs(logs.high)))))
    mean, low, high = (number_text(ratio, digits=digits) for ratio in np.exp(logs))
    return f"{score_title(metric)} {mean} times as high, 95% interval {low} to {high}"


def _difference_text(pairs: Doubles, metric: str) -> str:
    mean, low, high = interval(pairs[:, 0] - pairs[:, 1])
    return f"{score_title(metric)} {gap_text(metric, mean)}, {interval_text(metric, low, high)}"


def _rounded_up(gap: float, metric: str) -> float:
    """The gap, rounded up to the last digit that is shown of it."""
    step = 1e-4 if is_share(score_name(metric)) else min(10.0 ** (math.floor(math.log10(gap)) - 2), 1)
    return math.ceil(gap / step) * step
