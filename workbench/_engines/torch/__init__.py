"""The engine that has PyTorch train a user's own module. Only `held` can be imported without PyTorch."""
