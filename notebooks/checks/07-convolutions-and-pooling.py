assert before["alive"].equals(before["weights"])
assert run.history["val_accuracy"].iloc[-1] > 0.84
assert uniform.history["val_accuracy"].iloc[-1] > 0.82
assert totals["uniform"] < 0.75 * totals["global"]
assert signal_run.history["val_accuracy"].iloc[-1] > 0.9
assert volume_run.history["val_accuracy"].iloc[-1] > 0.9
