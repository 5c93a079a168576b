"""Readers of recorded outcomes: a plain table, and the layouts of other tools."""
