"""Sizes chosen for the processor that Numba compiles for."""

import platform

from numba.core import codegen, config

_ASKED = getattr(config, "CPU_FEATURES", None)
_FEATURES = codegen.get_host_cpu_features() if _ASKED is None else _ASKED
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_AVX2 = "+avx2" in _FEATURES or getattr(config, "CPU_NAME", None) == "haswell"
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM64 = platform.machine().lower() in ("aarch64", "arm64")

LANES = 64
"""The number of samples in a tile. A row has one value for each of them."""
ROW_BYTES = 4 * LANES

REGISTER = 16 if HAS_AVX512 else 8
"""The number of floats in one vector register (in a pair of them on Arm, which has twice as many as AVX2)."""

STRIP = 64 if HAS_AVX512 else 16
"""The lanes of the dense microkernel's block of six rows, which takes 24 of AVX-512's 32 registers, or 12 of 16."""
