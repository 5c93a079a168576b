"""The stages of a job, which `pipeline.py` puts in order."""
