"""Benchmarks and checks, run from a checkout. They use the package, never the reverse."""
