"""Benchmarks: run by hand, never part of a pass or a fail. `python -m tests.benchmarks --help` lists them."""
