"""What the simulator is given: synthetic jobs and faults, or those of traces."""
