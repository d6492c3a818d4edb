assert accuracy["dense"] > 0.93
assert accuracy["run 1"] > accuracy["dense"] - 0.04
