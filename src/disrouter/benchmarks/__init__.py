"""Benchmarks, built-in tasks and user files, as queries in three disjoint splits."""
