"""Bare metal: the agent that runs ranks on each node, and the executor that directs the agents."""
