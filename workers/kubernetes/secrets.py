"""Finds the Secrets that hold what a job names in `run.secrets`: its user's, or else its team's."""

from lightkube.resources.core_v1 import Secret

from keelrack.events.schema import LayoutCommand
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.api import Api, Refused


async def find_secrets(api: Api, prefix: str, command: LayoutCommand) -> dict[str, str]:
    """The Secret for each name. Only its keys are looked at; a kubelet gives the pod the value."""
    wanted = command.run.secrets if command.run else ()
    owned = [names.secret_name(prefix, "team", command.secrets_team)]
    if command.user is not None:
        owned.insert(0, names.secret_name(prefix, "user", command.user))
    found: dict[str, str] = {}
    for secret in owned if wanted else ():
        if item := await api.get(Secret, secret):
            found = {name: secret for name in wanted if name in (item.data or {})} | found
    if missing := [name for name in wanted if name not in found]:
        raise Refused(
            f"the job's owner has no secret {missing[0]!r}; add that key to the Secret {' or '.join(owned)}"
        )
    return found
