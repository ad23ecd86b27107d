"""Readers for the job and fault traces that the simulator takes."""
