"""The Kubernetes executor: pods for commands, and node events from Node objects."""
