"""Runs a scheduler against a workload in virtual time, and measures how it did."""
