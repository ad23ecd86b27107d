"""Bookkeeping: what events and decisions mean for the state. It chooses nothing.

Rebuilding a journal runs this package alone, so a change here changes the meaning of stored data.
"""
