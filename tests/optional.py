"""Which optional packages a notebook or a page of the manual needs."""

import importlib.util
import json
import re

_SIGNS = {
    "torch": r"(import|from) torch\b|\b(from|to)_torch\(",
    "onnx": r"(import|from) onnx\b|\bto_onnx\(",
    "onnxruntime": r"(import|from) onnxruntime\b",
    "optuna": r"(import|from) optuna\b|\bwb\.search\(",
    "distributed": r"(import|from) (dask\.)?distributed\b",
}


def needed_packages(code):
    return [package for package, sign in _SIGNS.items() if re.search(sign, code)]


def missing_packages(code):
    return [package for package in needed_packages(code) if importlib.util.find_spec(package) is None]


def notebook_code(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
