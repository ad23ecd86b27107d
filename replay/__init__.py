"""Work on journals with no server: rebuild, verify, what-if, the simulator and benchmarks."""
