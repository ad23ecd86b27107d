"""Bare metal: the agent that runs ranks on each node, and the executor that directs the agents.

They meet in `protocol`. An agent is a `service` round a `node`, which has a `rank` for each job, whose
`process` runs under a `keeper`. The `executor` carries out commands, and beside it the `watchdog` sets what
agents report against the scheduler's state. Both look through one `view`.
"""
