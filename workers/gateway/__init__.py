"""The gateway: events, status, health webhooks and the dashboard over HTTP."""

from keelrack.workers.gateway.options import DEFAULT_PORT, GatewayOptions, stored_token
from keelrack.workers.gateway.service import serve

__all__ = ["DEFAULT_PORT", "GatewayOptions", "serve", "stored_token"]
