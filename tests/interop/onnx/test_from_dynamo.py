"""PyTorch's newer exporter, which keeps the weights in a second file."""

import pytest

from tests.interop.onnx.helpers import assert_reads_pytorchs_file

pytest.importorskip("onnxscript")


pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["mobilenet_v3", "shufflenet_v2", "tcn", "unet", "autoencoder"])
def test_families(name, tmp_path):
    assert_reads_pytorchs_file(name, tmp_path / "model.onnx", dynamo=True, verbose=False)
