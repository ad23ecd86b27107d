"""Keelrack on NATS JetStream: the inbox, the journal, the command queue, notices and queries."""
