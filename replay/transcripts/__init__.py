"""Cutting an incident down to a test of the policy."""
