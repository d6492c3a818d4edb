"""The register blocks that this processor does not use. LLVM splits any vector, so they run here too, only slower."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

OTHER_BLOCKS = """
from workbench._kernels.runtime import processor
processor.REGISTER, processor.STRIP = (8, 16) if processor.HAS_AVX512 else (16, 64)
processor.HAS_AVX2 = False

from tests.engines import test_against_torch as cases
for density in (1.0, 0.3):
    cases.test_fused_step(2, density)
    cases.test_dense_at_odd_sizes(301, 65, density)
cases.test_a_gradient_through_a_relu_skips_its_zeros(203, 129, 1.0)
for dtype in ('uint8', 'float32'):
    cases.test_skipping_zeros_changes_no_bit(203, [], dtype)
cases.test_one_sgd_step_of_known_models(cases.small_cnn, 1.0)

from tests.engines import test_fused_convolutions as fused
for options in ({'kernel_size': 3, 'padding': 1}, {'kernel_size': 5, 'stride': 2, 'padding': 2}):
    fused.test_a_depthwise_convolution_does_the_work_of_its_batch_norms(options, (9, 14), 83, fused.nn.ReLU(), 0.7)
fused.test_a_sparse_convolution_takes_its_sites_singly_or_in_pairs((9, 7), 2)
"""


pytestmark = pytest.mark.slow


def test_the_other_register_blocks_agree_with_pytorch(tmp_path):
    pytest.importorskip("torch")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}  # The usual cache holds the usual blocks.
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", OTHER_BLOCKS], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
