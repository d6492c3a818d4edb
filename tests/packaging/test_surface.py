"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.packaging.surface import surface

CHANGED_DEFAULTS = {"scale_targets=False": "scale_targets=None"}
"""Each has its upgrade step in CHANGELOG.md."""


@pytest.mark.parametrize("release", ["7d5b598", "ce7cca6"])
def test_every_released_name_takes_its_released_arguments(release):
    pytest.importorskip("optuna")
    recorded = Path(__file__).with_name(f"surface-{release}.json").read_text(encoding="utf-8")
    for before, now in CHANGED_DEFAULTS.items():
        recorded = recorded.replace(before, now)
    names = json.loads(recorded)
    today = surface()
    assert names.keys() - today.keys() == set()
    for name, released in names.items():
        kept = today[name] and [it for it in today[name] if it in released or not it.startswith("KEYWORD_ONLY")]
        added = set(today[name] or ()) - set(released or ())
        assert kept == released, name
        assert all("=" in argument for argument in added), name
