"""`keelrack demo`: the real services, on a made-up cluster of their own."""

from keelrack.cli.demo.command import demo

__all__ = ["demo"]
