assert run.history["val_accuracy"].iloc[-1] >= 0.92
assert small_kb < large_kb / 3
assert accuracy >= 0.92  # That of the ONNX file, on the new cases.
assert difference < 1e-4
