"""These names have moved to `keelrack.workers.hosting.service`."""

from keelrack.workers.hosting.service import readiness

__all__ = ["readiness"]
