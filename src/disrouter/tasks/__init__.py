"""Benchmarks, built-in tasks and users' own rows, as queries in three disjoint splits."""
