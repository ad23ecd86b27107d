"""What agents and the Kubernetes executor must know of a request for output before they answer it."""

from nats.aio.msg import Msg

from keelrack.events.owners import user_of_token


def asker_of(message: Msg) -> str | None:
    """A user's subjects have the name as their sixth token. Those of trusted readers have none."""
    tokens = message.subject.split(".")
    return user_of_token(tokens[5]) if len(tokens) > 5 else None


def goes_to_an_inbox(message: Msg) -> bool:
    """Output is text of the asker's choosing, and NATS lets an answer go to any subject that they name."""
    return message.reply.startswith(("_INBOX", "_R_."))  # the second is of a request from another account
