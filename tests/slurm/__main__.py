"""Runs the comparison with a real Slurm. `make test-slurm` starts this in new network and process namespaces.

This Slurm has no authentication, so it must have loopback alone. Its daemons end with the namespace.
"""

import os
import socket
import subprocess
import sys

if os.getpid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("run this through `make test-slurm`, as root")
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
# glibc resolves no IPv4 address on a machine that has only 127.0.0.1.
subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
argv = [sys.executable, "-m", "pytest", "tests/slurm/beside_slurm.py", *sys.argv[1:]]
tests = os.spawnv(os.P_NOWAIT, sys.executable, argv)
while (ended := os.wait())[0] != tests:  # process 1 inherits the daemons' children
    pass
sys.exit(os.waitstatus_to_exitcode(ended[1]))
