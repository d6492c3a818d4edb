"""Whatever is wrong with an ONNX file, the error is a ValueError that names it."""

from pathlib import Path

import numpy as np
import pytest

import workbench as wb

pytest.importorskip("onnxruntime")

GOOD = (Path(__file__).parent / "keras" / "signal.onnx").read_bytes()


pytestmark = pytest.mark.slow


def test_changed_bytes_give_a_network_or_an_error_with_the_files_name(tmp_path):
    rng, path, messages = np.random.default_rng(0), tmp_path / "hurt.onnx", []
    for _ in range(250):
        content = bytearray(GOOD)
        content[rng.integers(1500)] = rng.integers(256)
        path.write_bytes(content)
        try:
            wb.interop.from_onnx(path)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 100
    assert all("hurt.onnx" in message for message in messages)
    assert any("not UTF-8 text" in message for message in messages)
