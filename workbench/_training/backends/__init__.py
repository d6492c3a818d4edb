"""What depends on the kind of model: a graph on the native engine, or a PyTorch module."""
