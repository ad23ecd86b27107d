"""The Kubernetes executor: pods for commands, and node events from Node objects.

An executor keeps nothing of its own. `executor` stores each command in its job's `record`, and `reconcile`
makes the pods match that record, so any executor can go on where another has stopped. The one that holds
the lease also runs `feed`, `audit`, `listener` and `exec_server`. `service` puts them together.
"""
