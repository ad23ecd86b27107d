"""Capacity planning: usable nodes in closed form, checked against the reducer or fed by a journal."""
