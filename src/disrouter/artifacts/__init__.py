"""The files that a job writes, with the reading of their older formats."""
