"""The kernels of all other layers and of the losses, the packing of a batch, and the kernels for one sample."""
