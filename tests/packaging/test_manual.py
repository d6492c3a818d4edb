"""The manual's guide is short, its links lead somewhere, and its examples run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.optional import ONE_THREAD, missing_packages

ROOT = Path(__file__).parents[2]
GUIDE = sorted((ROOT / "docs").glob("*.md"))
REFERENCE = sorted((ROOT / "docs/reference").glob("*.md"))
PAGES = [ROOT / "README.md", *GUIDE, *REFERENCE, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    """The page with all but its python blocks blanked, so that a traceback's line numbers are the page's."""
    lines, indent = [], None
    for line in page.read_text(encoding="utf-8").splitlines():
        if line.strip().startswith("```"):
            indent = line.index("`") if line.strip() == "```python" else None
            lines.append("")
        else:
            lines.append("" if indent is None else line[indent:])
    return "\n".join(lines)


def test_the_guide_is_short():
    """Lists of parameters, columns and errors belong in docstrings, from which the reference is made."""
    words = {page.name: len(page.read_text(encoding="utf-8").split()) for page in GUIDE}
    assert 0 < sum(words.values()) <= 22_000, f"The pages have these numbers of words: {words}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\(([^)#:]*)#([^)]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target if target else page).read_text(encoding="utf-8"))
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page.exists() and examples(page).strip()], ids=name_of)
def test_examples_run(page, tmp_path):
    code = examples(page)
    if missing := missing_packages(code):
        pytest.skip(f"needs {', '.join(missing)}")
    runner = "import sys; exec(compile(sys.stdin.buffer.read(), sys.argv[1], 'exec'))"
    command = [sys.executable, "-X", "utf8", "-c", runner, str(page)]
    place = {"cwd": tmp_path, "env": os.environ | ONE_THREAD}
    result = subprocess.run(command, input=code, **place, capture_output=True, encoding="utf-8", timeout=600)
    assert result.returncode == 0, result.stderr
    if page == PAGES[0]:
        assert "Pruning pays" in result.stdout
        assert "Warning" not in result.stderr
