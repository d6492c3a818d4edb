"""Files that PyTorch exports, and networks held against onnxruntime."""

import warnings

import numpy as np
import pytest

from tests.interop import cases
from tests.interop.families import assert_computes_the_same, built, torch
from workbench.interop import from_onnx, from_torch

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def run(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def assert_reads_pytorchs_file(name, path, **options):
    module, shape = built(name)
    x = cases.samples(shape)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.tensor(np.moveaxis(x[:1], -1, 1)),), path, input_names=["x"], **options)
    network = from_onnx(path)
    assert_computes_the_same(name, network, module, x)
    ours, direct = network.summary(), from_torch(module, shape).summary()
    assert ours["weights"].sum() == direct["weights"].sum()
    assert len(ours) <= len(direct)
