assert results.loc["repaired", "accuracy at 90%"] > accuracy(network) - 0.02
assert results.loc["repaired", "accuracy at 95%"] < accuracy(network) - 0.05
assert results.loc["cut only"].max() < accuracy(network) - 0.1
assert accuracy(chosen) > accuracy(network) - 0.02

assert layers.table.groupby("layer")["val_accuracy"].mean().idxmin() == "dense_3"
assert cuts["by sensitivity"] > cuts["global"]

assert (compared.summary(metric="accuracy")["difference"].iloc[1:] > 0).all()
