"""Networks to and from PyTorch modules."""
