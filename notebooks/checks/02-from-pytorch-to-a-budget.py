assert not budget.fits(network)
assert 3 < network.footprint(target=board)["milliseconds"] / 0.5 < 5
assert network.footprint(target=board)["flash_bytes"] > 6_000
assert budget.fits(quantized)

scores = found.confirmation.summary(metric="balanced_accuracy")["mean"]
assert scores["best"] >= max(0.9, scores["narrow"])
assert scores["best"] > scores["original"] - 0.04
assert scores["narrow"] > 0.9
