"""What the NATS layer must leave as it found it: other clients in the process, and users' folders."""

import logging

from nats.protocol import parser

from keelrack.events.jetstream.endpoint import state_folder
from keelrack.events.jetstream.nats_client import TolerantClient


async def test_only_our_own_client_reads_odd_subjects():
    client, heard, line = TolerantClient(), [], b"MSG a\x0cb 1 2\r\n"

    async def hear(sid, subject, *_):
        heard.append((sid, subject))

    client._process_msg = hear
    await client._ps.parse(line + b"{}\r\n")
    assert heard == [(1, b"a\x0cb")]
    assert parser.MSG_RE.match(line)[1] == b"a"
    assert logging.getLogger("asyncio").filters == []


def test_the_state_folder_is_where_the_first_release_put_it(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert state_folder() == tmp_path / "state" / "keelrack"
    monkeypatch.setenv("XDG_STATE_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert state_folder() == tmp_path / ".local" / "state" / "keelrack"
