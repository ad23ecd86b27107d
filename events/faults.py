"""The kind of a fault, by which reports group failures and the breaker counts them."""

from keelrack.events.schema import NodeFailed

# Keelrack's readers of health reports name a fault `source/what/where`, such as `xid/79/0008:01:00`.
_SOURCES = ("alert", "nvsentinel", "xid", "sxid")


def kind_in_name(fault: str) -> str:
    """The name without its device, error code or fingerprint. Other people's names stay whole."""
    parts = fault.split("/")
    if parts[0] == "alert" and parts[2:]:  # a site's name for an alert may hold slashes
        return "/".join(parts[:-1])
    return "/".join(parts[:2]) if parts[0] in _SOURCES else fault


def kind_of_fault(event: NodeFailed) -> str:
    return event.kind or kind_in_name(event.fault)
