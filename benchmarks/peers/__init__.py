"""The same work in PyTorch and JAX, each at its best."""
