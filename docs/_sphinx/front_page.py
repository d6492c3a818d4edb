"""A Sphinx extension that makes the README the site's front page, and gives it the sidebar's table of contents."""

import shutil
from pathlib import Path

from sphinx.application import Sphinx

CONTENTS = Path(__file__).with_name("contents.md")


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", _add_contents)
    app.connect("build-finished", _write_index)
    return {"parallel_read_safe": True}


def _add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    """Add the directives here, because a git host would show them if the README held them."""
    if page == app.config.root_doc:
        app.env.note_dependency(CONTENTS)
        source[0] += "\n" + CONTENTS.read_text(encoding="utf-8")


def _write_index(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.name == "html":
        shutil.copyfile(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")
