"""What `progress=True` shows while a run or a study trains: text, or a widget."""
