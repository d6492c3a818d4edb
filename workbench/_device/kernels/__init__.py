"""The hand-written C, and beside it the description of each kernel: what it takes, and the work that it does."""

from workbench._device.kernels import elementwise, linear, pool

KERNELS = (*linear.KERNELS, *pool.KERNELS, *elementwise.KERNELS)
