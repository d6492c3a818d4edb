"""nbval passes whatever a stripped notebook does, so these check that there is something to compare with."""

import importlib.util
import re
import shutil
import subprocess
import sys

import nbclient
import nbformat
import pytest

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
def test_a_notebook_installs_what_it_needs(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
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


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_keeps_its_assertions_in_a_file_of_checks(path):
    assertion = re.compile(r"(?m)^\s*assert\b")
    assert not assertion.search(notebook_code(path))
    assert assertion.search((path.parent / "checks" / f"{path.stem}.py").read_text(encoding="utf-8"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_ends_with_its_findings_and_a_link_to_the_manual(path):
    last = nbformat.read(path, as_version=4).cells[-1].source
    assert last.startswith("## What we found")
    assert re.search(r"\]\(\.\./docs/[\w-]+\.md\)", last)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_no_saved_output_names_a_folder_of_the_computer_that_ran_it(path):
    outputs = [output for cell in nbformat.read(path, as_version=4).cells for output in cell.get("outputs", ())]
    texts = [text for output in outputs for text in (output.get("text"), output.get("data", {}).get("text/plain"))]
    assert [text for text in texts if text and re.search(r"(?<![\w.])/\w+/|\b[A-Z]:\\", text)] == []


@pytest.mark.slow
def test_the_checks_see_their_notebooks_variables_and_can_fail(tmp_path):
    shutil.copy(bundled_folder("notebooks") / "conftest.py", tmp_path)
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks" / "sum.py").write_text("assert total == 3\nassert total == 4, 'the total is not 4'\n")
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("total = 1 + 2")]), tmp_path / "sum.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "sum.ipynb"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed" in result.stdout
    assert re.search("AssertionError.*: the total is not 4", result.stdout)


@pytest.mark.slow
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
    assert re.fullmatch(r"Training progress:\n.*1/2.*2/2.*Finished\.", progress.data["text/plain"], re.DOTALL)
    assert "image/png" in plot.data
