"""A Sphinx extension that keeps the colons of docstrings, and draws proper dashes in lists of parameters."""

import re
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx

_BEFORE_NAPOLEON = 400
_AFTER_NAPOLEON = 550
_HIDDEN_COLON = "\N{FULLWIDTH COLON}"


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("autodoc-process-docstring", _hide_colons, priority=_BEFORE_NAPOLEON)
    app.connect("autodoc-process-docstring", _restore_colons, priority=_AFTER_NAPOLEON)
    app.connect("doctree-read", _draw_dashes)
    return {"parallel_read_safe": True}


def _hide_colons(app: Sphinx, what: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    """Napoleon takes the text before a colon for a type, in the first line of a result or of a property."""
    for number, line in enumerate(lines):
        starts_result = lines[number - 1] == "Returns:" if number else what in ("property", "attribute")
        if starts_result:
            lines[number] = line.replace(":", _HIDDEN_COLON)


def _restore_colons(app: Sphinx, what: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    lines[:] = [line.replace(_HIDDEN_COLON, ":") for line in lines]


def _draw_dashes(app: Sphinx, doctree: nodes.document) -> None:
    """Sphinx puts two hyphens after a parameter's name, and counts on the smart quotes that conf.py turns off."""
    for field in doctree.findall(nodes.field_body):
        for text in list(field.findall(nodes.Text)):
            text.parent.replace(text, nodes.Text(re.sub(r"^ --(?!\S)", " \N{EN DASH}", text)))
