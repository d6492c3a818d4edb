"""From the columns of a DataFrame or a CSV file to inputs and labels."""
