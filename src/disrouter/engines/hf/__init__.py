"""All that runs in this process, on transformers."""
