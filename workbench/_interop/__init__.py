"""Exchange with PyTorch, ONNX and other tools' schedule configs."""
