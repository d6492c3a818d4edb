"""The kernels that change weights: the optimizers' updates and the magnitude cut."""
