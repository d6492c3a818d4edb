assert one_shot["difference"] < -0.10
assert label in ("50%", "80%", "90%")
assert 0.74 < accuracy < 0.88
assert found.confirmation.summary().loc["best", "difference"] < 0
