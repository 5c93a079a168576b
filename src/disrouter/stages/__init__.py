"""The stages around the model work, which `pipeline.py` puts in order."""
