"""Variants of a data set: the same rows under another spec, encoder or split. The data set caches each one."""

from __future__ import annotations

import contextlib
import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench._data.part import Part
from workbench._data.splitting.groups import Groups, detect_groups
from workbench._data.splitting.splitter import Split, Splitter, TooFewError
from workbench._data.splitting.table_groups import detect_table_groups
from workbench._data.table_parts import reencode_parts
from workbench._data.tables.encoder import Encoder, columns_of
from workbench._data.task_spec import TaskSpec

if TYPE_CHECKING:
    from workbench._data.dataset import Dataset


def parts_of(data: Dataset) -> dict[str, Part]:
    """The data set's parts, by the names of the attributes that hold them."""
    return {name: part for name, part in vars(data).items() if isinstance(part, Part)}


def with_spec(data: Dataset, spec: TaskSpec) -> Dataset:
    """The same rows under another spec, such as one with another scale for the targets."""
    key = _cache_key(spec)
    if key == _cache_key(data._spec):  # noqa: SLF001
        return data
    return data._variant(key, lambda: {"_spec": spec})  # noqa: SLF001


def _cache_key(spec: TaskSpec) -> tuple[str, bool]:
    return json.dumps(spec.to_json()), spec.scales_by_default


def with_encoder(data: Dataset, encoder: Encoder | None) -> Dataset:
    """A table's rows as another encoder reads them. Without an encoder on both sides, it is `data` itself."""
    if encoder is None or data.encoder is None or encoder == data.encoder:
        return data

    def changes() -> dict[str, Any]:
        parts = parts_of(data)
        return dict(zip(parts, reencode_parts(parts.values(), encoder), strict=True), _encoder=encoder)

    return data._variant(encoder, changes)  # noqa: SLF001


def with_test_from_validation(data: Dataset, share: float = 0.5) -> Dataset:
    """The data with that share of its validation rows as the test set. ValueError if they cannot be divided.

    Groups stay whole where they are enough. No model has trained on these rows, so it is safe to divide one.
    """

    def split_of(part: Part) -> Split:
        splitter = Splitter(part.labels, "y", data._spec.task, validation=0, test=share, seed=0)  # noqa: SLF001
        if part.groups is not None:
            with contextlib.suppress(TooFewError):
                return splitter.split(Groups(part.groups, is_given=True))
        with contextlib.suppress(TooFewError):
            if part.cells is None or data.encoder is None:
                return splitter.split(detect_groups(part.pair[0]))
            return splitter.split(
                detect_table_groups(replace(part.cells.table), columns_of(data.encoder), part.cells.rows)
            )
        return splitter.split()

    def changes() -> dict[str, Any]:
        part = data._validation  # noqa: SLF001
        split = split_of(part)
        return {"_validation": part.take(split.train), "_test": part.take(split.test), "_source_code": None}

    return data._variant(share, changes)  # noqa: SLF001
