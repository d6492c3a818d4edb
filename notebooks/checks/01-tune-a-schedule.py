assert 0.84 < accuracy["dense"] < 0.89
assert accuracy["cubic"] > max(accuracy["dense"] - 0.03, accuracy["one-shot"] + 0.04)
