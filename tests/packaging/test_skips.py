import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--fail-on-skip"], 1), (["--fail-on-skip", "-n", "1"], 1)])
def test_a_skip_fails_the_run_only_on_request(tmp_path, options, status):
    shutil.copy(ROOT / "conftest.py", tmp_path)
    (tmp_path / "test_passes.py").write_text("def test_it(): pass")
    (tmp_path / "test_skips.py").write_text("import pytest; pytest.importorskip('no_such_package')")
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-o", f"pythonpath='{ROOT.as_posix()}'", *options]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 passed, 1 skipped" in result.stdout
    assert result.returncode == status
