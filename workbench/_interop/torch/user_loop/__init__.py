"""What `TorchPruner` does inside a user's own training loop."""
