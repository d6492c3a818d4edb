"""Pooling on the compiled kernels, for the native engine and for the pool layers on plain arrays."""
