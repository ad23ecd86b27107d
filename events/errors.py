"""Errors whose message is meant for a person, and needs no traceback."""


class KeelrackError(Exception):
    """Something could not be done. The command line prints the message and exits with 1."""


class BadInput(KeelrackError, ValueError):
    """A file, argument or event is wrong. The command line prints the message and exits with 2."""


class InvalidEvent(BadInput):
    """Bytes that are no event. The message names the field or the limit."""


class Unavailable(KeelrackError):
    """The NATS server did not answer in time. A write that ends this way may still have been stored."""


class Denied(KeelrackError):
    """The server refused the credentials, or they do not allow what was tried."""


class NoCluster(KeelrackError):
    """The server has no streams for the cluster, because no scheduler has run there."""


class Refused(KeelrackError):
    """A stream declined to store a message, as the inbox does when it is full."""


class NoLeader(Unavailable):
    """No scheduler answered a query."""


class Fenced(KeelrackError):
    """Someone else has written to the journal, or holds the lease."""


class JournalGap(KeelrackError):
    """The journal does not hold the record that was asked for."""


class FeedGap(KeelrackError):
    """The feed cannot go on from that position without leaving something out."""


def first_error(error: BaseException) -> BaseException:
    """Task groups wrap what their tasks raise, and the first error is what ended the group."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
