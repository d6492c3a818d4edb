"""The engine that trains a user's own module in PyTorch. Only `module_info` can be imported without PyTorch."""
