"""What holds for the tests, the doctests and the notebooks alike."""

import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from tests import optional
from tests.optional import ONE_THREAD, missing_packages, notebook_code

ROOT = Path(__file__).parent

# The same examples every time, and no clock: the first example may have to wait for the compiler.
settings.register_profile(
    "workbench", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("workbench")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="fail the run if anything is skipped")
    parser.addoption("--device", default="cpu", help="where the tests of TorchModel and TorchPruner train, as in cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make check`")
    config.option.nbval_sanitize_with = str(ROOT / "notebooks" / "nbval.cfg")
    if getattr(config.option, "numprocesses", None):  # Beside each other, PyTorch's threads are many times slower.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    gc.set_threshold(50_000)  # The compiler makes millions of objects, and each collection looks at PyTorch's too.
    # A process that a script starts in the background ignores Ctrl-C, as do its children. Some tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if (device := config.getoption("--device")) != "cpu":
        train_modules_on(device)


def train_modules_on(device):
    """Make the device `TorchModel`'s default, and the one to which the tests of `TorchPruner` move their modules."""
    import torch

    from workbench.interop import TorchModel

    optional.DEVICE = TorchModel.__init__.__kwdefaults__["device"] = device
    torch.backends.cudnn.allow_tf32 = False  # Tests compare with the CPU, and TensorFloat-32 keeps only three digits.


def pytest_ignore_collect(collection_path):
    """Import a module for its doctests only if it has some: it may need an optional package."""
    if collection_path.suffix == ".py" and not collection_path.name.startswith("test_"):
        source = collection_path.read_text(encoding="utf-8")
        if ">>>" not in source or missing_packages(source):
            return True
    return None


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(items):
    notebooks = {item.path for item in items if item.path.suffix == ".ipynb"}
    missing = {path: missing_packages(notebook_code(path)) for path in notebooks}
    for item in items:
        if item.path in notebooks:
            item.add_marker(pytest.mark.slow)
        if missing.get(item.path):
            item.add_marker(pytest.mark.skip(reason=f"needs {', '.join(missing[item.path])}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """nbval starts a notebook's kernel in its folder, and notebooks leave results there. So it gets a copy of that."""
    notebook = item.parent
    if item.path.suffix == ".ipynb" and notebook.path == item.path:
        scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        item.config.add_cleanup(scratch.cleanup)
        results = shutil.ignore_patterns("results")
        shutil.copytree(notebook.path.parent, scratch.name, ignore=results, dirs_exist_ok=True)
        notebook.path = Path(scratch.name, notebook.path.name)
        with mock.patch.dict(os.environ, ONE_THREAD):
            return (yield)
    return (yield)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--fail-on-skip") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("")
        reporter.write_line("FAILED: something was skipped, and --fail-on-skip is on.", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def cut_from_the_original(monkeypatch):
    """`shrink` treats a test's tiny runs as it does real ones."""
    monkeypatch.setattr("workbench._studies.shrink.recipes._CHEAP_MULTIPLIES", 0)
