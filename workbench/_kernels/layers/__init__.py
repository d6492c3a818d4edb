"""The kernels of all other layers and of the losses, and those for one sample."""
