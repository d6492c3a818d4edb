"""Tells a table's raw numbers from standardised ones, so that a network gets those that it has learnt from."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.tables.encoder import Encoder, NumberColumn, columns_of

_MANY_ROWS = 8
_FAR_FROM_STANDARD = 8
_FAR_FOR_FEW_ROWS = 30  # A few rows may be outliers.
_NEAR_THE_MEAN = 5


def refuse_raw_rows(x: NDArray[Any], encoder: Encoder, name: str) -> None:
    """Raise if an array, which is taken as encoded inputs, plainly holds the table's own numbers."""
    columns = [column for column in columns_of(encoder) if isinstance(column, NumberColumn)]
    if len(columns) != len(columns_of(encoder)) or x.shape[1:] != (len(columns),) or not len(x):
        return
    medians = np.median(x[:64], axis=0)
    distances = [abs(value - column.mean) / column.scale for value, column in zip(medians, columns, strict=True)]
    limit = _FAR_FROM_STANDARD if len(x) >= _MANY_ROWS else _FAR_FOR_FEW_ROWS
    if max(distances) < _NEAR_THE_MEAN and np.abs(medians).max() > limit:
        raise ValueError(
            f"{name} holds the table's raw numbers, but an array is taken as encoded inputs; pass a DataFrame with "
            "the table's columns, which the network encodes itself"
        )


def without_standardising(encoder: Encoder) -> Encoder:
    """The encoder that passes numbers on as they are."""
    return Encoder(
        replace(it, mean=0.0, scale=1.0) if isinstance(it, NumberColumn) else it for it in columns_of(encoder)
    )
