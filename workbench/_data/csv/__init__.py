"""The CSV reader. `reader.py` takes a file through `text.py`, `rows.py` and `columns.py`, once each."""
