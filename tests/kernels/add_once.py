"""A script for the tests of the cache: runs one kernel, and prints its result and whether it had to be compiled."""

import numpy as np

from workbench._kernels.layers import elementwise
from workbench._kernels.runtime import jit
from workbench._kernels.runtime.program import KernelCall, Phase, Program

if __name__ == "__main__":
    x = np.full(64, -1, np.float32)
    out = np.zeros(64, np.float32)
    compiled = []
    with jit.on_compile(lambda: compiled.append(1)):
        Program([Phase([KernelCall(elementwise.add, elementwise.Sum(x, x, out, fuse_relu=True))])]).run()
    print(out[0], bool(compiled))
