"""Converts networks to and from ONNX files."""
