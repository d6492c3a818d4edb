assert dense.history.val_balanced_accuracy.iloc[-1] > 0.68
assert chosen == "95%"
assert changes.by_class.loc["fault", "pruned"] > 0.5 > 0.1 > changes.by_class.loc["fault", "unweighted"]
assert changes.by_class.loc["fault", "dense"] > 0.5
assert changes.table["accuracy"].idxmax() == "unweighted"
assert used[:3] == names[:3]
assert len(used) <= 7
