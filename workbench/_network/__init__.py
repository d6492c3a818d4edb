"""Float and quantized networks, their predictions and their metrics."""
