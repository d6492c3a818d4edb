"""The notebooks and the manual, as they lie in the project and as `workbench lab` copies them."""

from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import nbformat
import pytest
from markdown_it import MarkdownIt

from workbench._bundled import bundled_folder
from workbench._bundled.examples import copy_notebooks

NOTEBOOKS = sorted(bundled_folder("notebooks").glob("*.ipynb"))


def markdown(path):
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    return "\n\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")


def linked_files(path):
    """The files that a page or a notebook links to or shows, as a Markdown parser finds them."""
    tokens = [token for block in MarkdownIt().parse(markdown(path)) for token in block.children or ()]
    urls = [urlsplit(token.attrGet("href") or token.attrGet("src") or "") for token in tokens]
    return [(path.parent / url.path).resolve() for url in urls if url.path and not url.scheme]


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab").resolve()
    copy_notebooks(folder)
    return folder


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebooks_links_lead_to_the_same_files_in_the_project_and_in_the_copy(path, copied):
    originals, copies = linked_files(path), linked_files(copied / path.name)
    assert [file for file in originals if not file.is_file()] == []
    assert [file.name for file in copies] == [file.name for file in originals]


@pytest.mark.slow
def test_every_link_of_a_copy_leads_to_a_file_that_jupyterlab_can_open(copied):
    targets = {file for path in [*copied.glob("*.ipynb"), *copied.glob("manual/*.md")] for file in linked_files(path)}
    assert {file.suffix for file in targets} >= {".ipynb", ".md", ".png"}
    assert [file for file in targets if not (file.is_file() and file.is_relative_to(copied))] == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_copy_has_the_same_code_and_outputs(path, copied):
    original, copy = (
        [cell for cell in nbformat.read(file, 4).cells if cell.cell_type == "code"]
        for file in (path, copied / path.name)
    )
    assert copy == original


def test_the_model_that_a_notebook_opens_is_copied_with_it(copied):
    assert (copied / "clothes_int8.tflite").read_bytes() == NOTEBOOKS[0].with_name("clothes_int8.tflite").read_bytes()


def test_copying_overwrites_nothing_and_brings_back_what_was_deleted(tmp_path, copied):
    edited, deleted, *_ = copy_notebooks(tmp_path / "new" / "folder")
    assert edited.name == NOTEBOOKS[0].name
    page = edited.parent / "manual" / "README.md"
    edited.write_text("my work")
    page.write_text("my notes")
    deleted.unlink()
    copy_notebooks(edited.parent)
    assert (edited.read_text(), page.read_text()) == ("my work", "my notes")
    assert deleted.read_bytes() == (copied / deleted.name).read_bytes()


def test_a_copy_that_fails_leaves_no_half_notebook(tmp_path, monkeypatch):
    real_open = Path.open

    def open_on_a_full_disk(path, mode="r", *arguments, **options):
        if mode != "xb":
            return real_open(path, mode, *arguments, **options)
        real_open(path, mode).close()
        file = mock.MagicMock()
        file.__enter__().write.side_effect = OSError("No space left on device")
        return file

    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    with pytest.raises(OSError, match="No space"):
        copy_notebooks(tmp_path)
    assert list(tmp_path.iterdir()) == []
