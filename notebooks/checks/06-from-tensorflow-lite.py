before, after = table.iloc[0], table.iloc[-1]
assert before["accuracy"] > 0.87
assert after["accuracy"] > before["accuracy"] - 0.03
assert after["flash_bytes"] < before["flash_bytes"] / 2
assert (table.loc["fewer channels"] < before)[["flash_bytes", "ram_bytes", "milliseconds"]].all()
assert after["milliseconds"] < before["milliseconds"] / 1.6
