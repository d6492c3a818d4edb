"""Compiles kernels, caches them, and runs tables of them on several threads."""
