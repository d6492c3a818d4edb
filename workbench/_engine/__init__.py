"""Turns layers and stores into a plan of kernels, and runs it."""
