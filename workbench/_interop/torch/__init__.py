"""Converts networks to and from PyTorch modules, and prunes a module in a user's own loop."""
