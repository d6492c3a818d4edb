import pytest

from tests.browser.lab import find_chromium, jupyter_lab
from tests.optional import ONE_THREAD


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    pytest.importorskip("playwright")
    pytest.importorskip("jupyterlab")
    if find_chromium() is None:
        pytest.skip("needs chromium on PATH")
    with jupyter_lab(tmp_path_factory.mktemp("lab"), ONE_THREAD) as lab:
        yield lab


@pytest.fixture
def run_notebook(lab):
    """Opens a notebook of the given cells on a fresh kernel, and runs it."""
    notebooks = []

    def run(*cells, **options):
        notebooks.append(lab.open(cells, **options))
        notebooks[-1].run_all()
        return notebooks[-1]

    yield run
    for notebook in notebooks:
        notebook.close()
