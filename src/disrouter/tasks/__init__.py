"""Benchmarks, built-in tasks and users' rows, as queries in three disjoint splits."""
