"""An agent's notes of who owns which output."""

import time

from keelrack.workers.agent import logfiles


def test_an_owner_is_remembered_for_as_long_as_the_output_and_unnoted_output_is_nobodys(tmp_path):
    for generation in (1, 11):
        (tmp_path / logfiles.name_of("e", generation, 0, 1, generation)).touch()
    for generation in (2, 11):
        logfiles.note(tmp_path, "e", generation, "owner", "ann")
    logfiles.drop_notes(tmp_path, before=time.time() - 3600)
    assert len(list(tmp_path.glob("*.owner"))) == 2  # a rank may have yet to start

    logfiles.drop_notes(tmp_path, before=time.time() + 3600)
    assert [note.name for note in tmp_path.glob("*.owner")] == ["g11-e.owner"]
    users = ("ann", "bo", None)
    readable = {user: {log.since for log in logfiles.logs_in(tmp_path, "n1", user)} for user in users}
    assert readable == {"ann": {11}, "bo": set(), None: {1, 11}}
