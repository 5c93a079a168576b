"""Plumbing that is not about routing: files, tables, digests, secrets and progress."""
