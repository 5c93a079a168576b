"""Utility, intervals, curves and self-assessment. Pure: no I/O, no torch."""
