"""Benchmarks of the reducer and of rebuilding, on synthetic clusters."""
