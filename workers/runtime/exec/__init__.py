"""`keelrack exec`: a command inside a running job, by one protocol for agents and pods."""
