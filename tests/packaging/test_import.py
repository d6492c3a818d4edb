import os
import subprocess
import sys

import pytest

PROBE = """
import sys
from numba.core import event

with event.install_recorder("numba:compile") as compilations:
    import workbench as wb
    from workbench import datasets, interop, nn, optim

    wb.Experiment, wb.Pruning, wb.Cubic, wb.Dataset, wb.Network, wb.Run, wb.set_palette

print(len(compilations.buffer), *{name.partition(".")[0] for name in sys.modules})
"""
PLOTTING_AND_WIDGETS = {"matplotlib", "bqplot", "ipywidgets", "IPython"}
SLOW = {"chardet", "rich", "pandas", "pooch"}
OPTIONAL = {"torch", "onnx", "optuna", "dask", "distributed", "jupyterlab"}


pytestmark = pytest.mark.slow


def test_importing_compiles_nothing_and_loads_nothing_heavy(tmp_path):
    empty_cache = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compilations, *loaded = subprocess.check_output([sys.executable, "-c", PROBE], env=empty_cache, text=True).split()
    assert compilations == "0"
    assert "workbench" in loaded
    assert set(loaded) & (PLOTTING_AND_WIDGETS | SLOW | OPTIONAL) == set()
