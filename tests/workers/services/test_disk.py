"""Files that are written whole, and that nobody else can read on the way."""

import os
import stat

import pytest

from keelrack.workers.hosting.disk import write_atomically


def mode_of(file):
    return stat.S_IMODE(os.stat(file).st_mode)


@pytest.fixture
def umask():
    before = os.umask(0)
    yield os.umask
    os.umask(before)


def test_a_file_is_private_from_the_moment_it_is_made(tmp_path, umask, monkeypatch):
    modes_when_made = []
    monkeypatch.setattr(os, "fchmod", lambda descriptor, _: modes_when_made.append(mode_of(descriptor)))
    write_atomically(tmp_path / "token", b"secret")
    assert modes_when_made == [0o600]


def test_a_file_gets_its_mode_whatever_the_umask_and_the_old_file_had(tmp_path, umask):
    (path := tmp_path / "program").write_bytes(b"old")
    umask(0o077)
    write_atomically(path, b"new", mode=0o755)
    assert (mode_of(path), path.read_bytes(), os.listdir(tmp_path)) == (0o755, b"new", ["program"])


def test_whoever_has_a_crashed_writers_draft_open_reads_nothing_new(tmp_path):
    (draft := tmp_path / ".token.new").write_bytes(b"half")
    with draft.open("rb") as held:
        write_atomically(tmp_path / "token", b"secret")
        assert held.read() == b"half"
    assert (tmp_path / "token").read_bytes() == b"secret"
