"""Pools, alone and fused with the convolution before them."""
