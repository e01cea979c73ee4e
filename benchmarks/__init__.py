"""Benchmarks and hardware checks. They are not installed; run them from a checkout."""
