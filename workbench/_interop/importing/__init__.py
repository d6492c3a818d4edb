"""What the readers of PyTorch modules and ONNX files share: from their operations to a checked network."""
