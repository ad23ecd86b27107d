"""The services: everything that talks to NATS, DuckDB, processes or Kubernetes."""
