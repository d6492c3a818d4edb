assert 0.83 < scores(dense).val_accuracy < 0.90

assert results.val_loss.idxmax() == "random"
assert 0.78 < results.val_accuracy["magnitude"] < 0.88
real = results.val_accuracy.drop("random")
assert real.max() - real.min() < 0.05 < real.min() - results.val_accuracy["random"]

assert pruned.val_accuracy.between(0.75, 0.90).all()
assert pruned.val_accuracy.min() > table.val_accuracy["dense"] - 0.06
assert sizes.max() < 0.2
assert list(pruned.index[pruned.dense_multiplies < table.dense_multiplies["dense"] / 2]) == ["channels"]

assert difference < 1e-4
