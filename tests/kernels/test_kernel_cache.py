"""Compiling, caching and threads, each in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import workbench

ADD = "\n" + (Path(__file__).parent / "add_once.py").read_text()

POOL = """
from workbench import nn
from workbench._kernels.runtime import jit

compiled = []
with jit.on_compile(lambda: compiled.append(1)):
    print([nn.AvgPool(2).forward([[[1] * width, [4] * width]]).sum().item() for width in (1, 3)], bool(compiled))
"""

NO_CACHE_FOLDER = """
from numba.core import caching
def refuse(self):
    raise PermissionError("read-only")
caching._CacheLocator.ensure_cache_path = refuse
"""

FORK = """
import os, numpy as np
from workbench import nn
x = np.ones((64, 64, 64, 32), np.float32)
nn.AvgPool(2).forward(x)
if os.fork() == 0:
    os._exit(int(nn.AvgPool(2).forward(3 * x).min()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


pytestmark = pytest.mark.slow


def python(code, folder=None):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_cache_is_used_until_a_callee_in_another_subfolder_changes(tmp_path):
    shutil.copytree(
        Path(workbench.__file__).parent, tmp_path / "workbench", ignore=shutil.ignore_patterns("__pycache__")
    )
    assert python(ADD, tmp_path) == "0.0 True"
    assert python(ADD, tmp_path) == "0.0 False"
    callee = tmp_path / "workbench/_kernels/simd/functions.py"
    callee.write_text(callee.read_text().replace("where(x < floor, floor, x)", "where(x < floor, 7.0, x)"))
    assert python(ADD, tmp_path) == "7.0 True"


def test_a_damaged_cache_file_is_compiled_again_and_replaced(tmp_path):
    code = f"import os; os.environ['NUMBA_CACHE_DIR'] = {str(tmp_path)!r}" + ADD
    assert python(code) == "0.0 True"
    for suffix in ("nbc", "nbi"):
        (path,) = tmp_path.rglob(f"*.add_*.{suffix}")
        good = path.read_bytes()
        middle = len(good) // 2
        for damaged in (b"", good[:middle], good[:middle] + bytes(512) + good[middle + 512 :]):
            path.write_bytes(damaged)
            assert python(code) == "0.0 True"
        assert python(code) == "0.0 False"


def test_each_variant_of_the_pooling_kernel_is_cached_as_itself():
    assert python(POOL).startswith("[2.5, 7.5]")
    assert python(POOL) == "[2.5, 7.5] False"


def test_kernels_compile_where_no_cache_can_be_written():
    assert python(NO_CACHE_FOLDER + ADD) == "0.0 True"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_child_can_use_threads():
    assert python(FORK) == "3"
