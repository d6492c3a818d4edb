"""The matrix products of Dense and Conv layers, dense and sparse."""
