assert not budget.fits(network)
assert budget.fits(small)
assert 0 < len(heard) < len(answers)
assert accuracy > 0.65
