"""Executors: the framework that works the command queue, and the simulated executor."""
