"""Changing the past: a journal run again, with other settings, faults or racks."""
