assert pruned.summary().loc[["conv_1", "dense_2"], "sparsity"].eq(0).all()
assert small.summary().loc["dense_2", "alive"] < pruned.summary().loc["dense_2", "alive"]

gain = table.loc["dense"] / table.loc["pruned"]
assert gain["flash_bytes"] > 3
assert gain["milliseconds"] > 2
assert gain["ram_bytes"] <= 1
assert (table["int8 accuracy"] > table["float accuracy"] - 0.005).all()
assert table.loc["pruned", "int8 accuracy"] > table.loc["dense", "int8 accuracy"] - 0.03

assert np.array_equal(outputs, small.predict(images))
