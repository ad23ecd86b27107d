"""Binding an event to its sender. tests/deploy/test_owners.py tries the same on secured servers."""

import pytest

from keelrack.events import InvalidEvent, encode
from keelrack.events.errors import BadInput
from keelrack.events.jetstream.inbox import read_event
from keelrack.events.jetstream.reader import StreamMessage
from keelrack.events.owners import sent_by
from keelrack.events.schema import JobCancelled, JobCompleted
from keelrack.workers.gateway.options import GatewayOptions, parse_user_tokens


@pytest.mark.parametrize(
    ("given", "becomes"),
    [
        (None, "user/ann"),
        ("", "user/ann"),
        ("nightly", "user/ann/nightly"),
        ("user/ann/nightly", "user/ann/nightly"),
        ("user/anna", "user/ann/user/anna"),
    ],
)
def test_a_users_source_lies_under_their_name(given, becomes):
    event = sent_by("ann", JobCancelled(job="a", source=given))
    assert (event.user, event.source) == ("ann", becomes) and sent_by("ann", event) == event


@pytest.mark.parametrize(
    ("subject", "event", "complaint"),
    [
        ("user.ann.job.completed", JobCompleted(job="a"), "needs an operator"),
        ("user.*.job.cancelled", JobCancelled(job="a"), "names no user"),
        ("user.job.cancelled", JobCancelled(job="a"), "its subject says"),
        ("user", JobCancelled(job="a"), "its subject says"),
        ("user.ann.job.cancelled", JobCancelled(job="a", source="s" * 512), "over 512 bytes"),
    ],
)
def test_the_scheduler_refuses_what_wider_permissions_would_let_through(subject, event, complaint):
    with pytest.raises(InvalidEvent, match=complaint):
        read_event(StreamMessage(1, 1, f"keelrack.c.events.{subject}", encode(event), None))


def test_users_tokens_may_be_set_apart_by_commas_spaces_or_lines():
    assert parse_user_tokens(" ann:a:1, bo.b:b\r\ncy:c,\n") == {"ann": "a:1", "bo.b": "b", "cy": "c"}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("ann:a,hidden", "entry 2"),
        ("ann:hidden,ann:b", "twice"),
        ("ann:hidden,bo:hidden", "also another's"),
        ("ann:main", "also another's"),
        ("a/b:hidden", "is not one"),
    ],
)
def test_a_mistake_in_users_tokens_is_named_without_the_token(text, complaint):
    with pytest.raises(BadInput, match=complaint) as raised:
        GatewayOptions(token="main", user_tokens=parse_user_tokens(text))
    assert "hidden" not in str(raised.value)
