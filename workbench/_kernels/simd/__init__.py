"""Vectors in registers, and the operations on them that kernels share."""
