"""A small compressed file that unpacks to a huge one is refused before it is parsed."""

import gzip
import resource
import subprocess
import sys

import pytest

HEADER = b"job_id,submission_time,duration,num_gpu\n"
EVENT = b'{"type":"clock.ticked","metadata":{"a":['


@pytest.mark.parametrize(
    ("command", "head", "piece", "mib", "complaint"),
    [
        ("inventory", b'{"kind":"List","items":[', b"{},", 100, "5,000,000 values"),
        ("inventory", b"{}", b" 1", 30, "text follows"),
        ("inventory", b"items: [", b"a,", 30, "1,500,000 values"),
        ("inventory", b"", b"x", 300, "160 MiB"),
        ("health", b"[", b"{},", 100, "5,000,000 values"),
        ("health", b"", b"\n", 100, "5,000,000 lines"),
        ("health --follow", b"NVRM: ", b"1", 100, "line 1: it is over the limit of 2 MiB"),
        ("simulate --jobs", HEADER, b",", 200, "line 2: it is over the limit of 2 MiB"),
        ("publish", EVENT, b"[],", 100, "line 1: it is over the limit of 2 MiB"),
        ("submit", b"envs: [", b"a,", 2, "256 KiB"),
    ],
)
def test_it_is_refused_within_a_gigabyte(tmp_path, nats_server, command, head, piece, mib, complaint):
    path = tmp_path / "small.gz"
    path.write_bytes(gzip.compress(head) + gzip.compress(piece * (2**20 // len(piece))) * mib)
    done = subprocess.run(
        [sys.executable, "-m", "keelrack", *command.split(), path],
        env={"KEELRACK_URL": nats_server.url},
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
    )
    assert done.returncode == 2 and complaint in done.stderr and "small.gz" in done.stderr, done.stderr
