"""What a notebook or a page of the manual needs to run: optional packages, and an environment."""

import importlib.util
import json
import re

ONE_THREAD = {"NUMBA_NUM_THREADS": "1"}
"""For the processes that run them: beside other tests, two threads spend much of their time waiting for each other."""

DEVICE = "cpu"
"""Where PyTorch modules train. `pytest --device` sets it before any test is imported."""

_SIGNS = {
    "torch": r"(import|from) torch\b|\b(from|to)_torch\(",
    "onnx": r"(import|from) onnx\b|\bto_onnx\(",
    "onnxruntime": r"(import|from) onnxruntime\b",
    "tflite": r"(import|from) tflite\b|\bfrom_tflite\(",
    "optuna": r"(import|from) optuna\b|\bwb\.(search|shrink)\(",
    "distributed": r"(import|from) (dask\.)?distributed\b",
}


def needed_packages(code):
    return [package for package, sign in _SIGNS.items() if re.search(sign, code)]


def missing_packages(code):
    return [package for package in needed_packages(code) if importlib.util.find_spec(package) is None]


def notebook_code(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
