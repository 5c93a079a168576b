"""The table of outcomes, with a row for each query and model, and the one road to evidence."""
