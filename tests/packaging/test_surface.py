"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.packaging.surface import surface

RELEASED = json.loads(Path(__file__).with_name("surface-7d5b598.json").read_text(encoding="utf-8"))


def test_every_released_name_takes_its_released_arguments():
    pytest.importorskip("optuna")
    today = surface()
    assert RELEASED.keys() - today.keys() == set()
    for name, released in RELEASED.items():
        kept = today[name] and [it for it in today[name] if it in released or not it.startswith("KEYWORD_ONLY")]
        added = set(today[name] or ()) - set(released or ())
        assert kept == released, name
        assert all("=" in argument for argument in added), name
