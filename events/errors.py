"""Errors whose message is meant for a person, and needs no traceback."""


class KeelrackError(Exception):
    """Something could not be done. The command line prints the message and exits with 1."""


class BadInput(KeelrackError, ValueError):
    """A file, argument or event is wrong. The command line prints the message and exits with 2."""


class InvalidEvent(BadInput):
    """Bytes that are no event. The message names the field or the limit."""


def first_error(error: BaseException) -> BaseException:
    """Task groups wrap what their tasks raise, and the first error is what ended the group."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
