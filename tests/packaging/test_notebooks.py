"""nbval passes whatever a stripped notebook does, so these check that there is something to compare with."""

import importlib.util
import re

import nbclient
import nbformat
import pandas as pd
import pytest
from nbval.plugin import get_sanitize_patterns

from tests.optional import needed_packages, notebook_code
from workbench._bundled import bundled_folder

NOTEBOOKS = sorted(bundled_folder("notebooks").glob("*.ipynb"))


def test_the_notebooks_are_found_and_numbered_in_order():
    assert NOTEBOOKS
    assert [int(path.name[:2]) for path in NOTEBOOKS] == list(range(1, len(NOTEBOOKS) + 1))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_was_run_once_from_top_to_bottom(path):
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    kinds = {output.output_type for cell in cells for output in cell.outputs}
    assert kinds
    assert "error" not in kinds
    assert notebook.metadata.kernelspec.name == "python3"
    assert "widgets" not in notebook.metadata
    for cell in cells:
        assert not re.search("nbval", cell.source + str(cell.metadata), re.IGNORECASE), "no cell may opt out of nbval"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_defines_the_words_of_the_glossary_before_it_uses_them(path):
    text = "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells)
    for word in ("superbatch", "cut", "window", "allocation", "branch", "footprint"):
        first = re.search(rf"(?i)(.?)\b{word}(e?s)?\b", text)
        assert first is None or first[1] == "*", word


def sanitized(text):
    for pattern, replacement in get_sanitize_patterns((bundled_folder("notebooks") / "nbval.cfg").read_text("utf-8")):
        text = re.sub(pattern, replacement, text)
    return text


def test_nbval_overlooks_times_and_tables_of_metrics():
    table = pd.DataFrame({"step": [10, 20], "val_loss": [0.51, 0.42]})
    for text in (repr(table), table._repr_html_(), repr(table.iloc[0])):
        assert sanitized(text) == "TABLE"
    assert sanitized("took 1.25 s, or 1,250 ms") == "took TIME, or TIME"


def test_nbval_overlooks_a_printed_measure_but_not_its_label():
    assert sanitized("dense accuracy: 86.5%\n12 cuts\n") == "dense accuracy: FIGURE\n12 cuts\n"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_shows_figures_and_installs_what_it_needs(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    printed = "".join(output.get("text", "") for cell in cells for output in cell.outputs)
    assert not re.search(r": (True|False)$", printed, re.MULTILINE), "print the figure, and assert the check"
    installs = " ".join(re.findall("%pip install .*", cells[0].source))
    assert [package for package in needed_packages(notebook_code(path)) if package not in installs] == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_no_notebook_installs_pytorch_and_one_that_needs_it_says_how_at_once(path, monkeypatch):
    assert not re.search(r"(?m)^\s*[%!].*install.*torch", notebook_code(path))
    if "torch" in needed_packages(notebook_code(path)):
        first = next(cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code")
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
        with pytest.raises(ImportError, match=r"%pip install torch --index-url \S+/cpu"):
            exec(first.source, {})


def test_nbval_compares_counts_and_checks():
    counts = pd.DataFrame({"step": [10, 20], "alive": [500, 50]})
    for text in (repr(counts), counts._repr_html_(), "930 steps\naccuracy  above 80%: True\nloss  below 1: True\n"):
        assert sanitized(text) == text


def test_optional_packages_are_found_from_the_code():
    assert needed_packages("import torchless\nwb.sweep(experiment, variants)") == []
    assert needed_packages("from torch import nn\nwb.interop.to_onnx(a, b)\nwb.search(c)") == [
        "torch",
        "onnx",
        "optuna",
    ]


def test_the_first_cell_of_a_fresh_kernel_shows_progress_and_a_picture():
    code = """
import workbench as wb
data = wb.Dataset([[0.0], [1.0]] * 20, [0, 1] * 20)
model = wb.nn.Sequential([wb.nn.Dense(2)])
wb.Experiment(model, data, steps=wb.Steps(2, batch_size=8), optimizer=wb.optim.SGD(2)).run().plot()
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.execute(notebook, timeout=300)
    progress, plot = notebook.cells[0].outputs
    assert "application/vnd.jupyter.widget-view+json" in progress.data
    assert "image/png" in plot.data
