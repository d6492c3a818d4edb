"""The CSV reader. `reader.py` has its steps in order: text, layout, rows, columns."""
