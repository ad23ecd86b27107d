"""Keelrack: an event-sourced scheduler for GPU clusters built of NVLink racks."""
