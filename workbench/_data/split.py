"""The seeded, stratified choice of validation rows."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.targets import REGRESSION, encode_targets, find_classes

_REGRESSION_STRATA = 10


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
    classes = None if task == REGRESSION else find_classes([(name, labels)])
    strata = _strata(encode_targets(labels, classes, name))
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


def _strata(targets: NDArray[Any]) -> NDArray[Any]:
    """Classes, or for regression the quantile bins of the first output."""
    if targets.ndim == 2:
        bins = int(np.clip(len(targets) // 20, 1, _REGRESSION_STRATA))
        first = targets[:, 0].astype(np.float64)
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
