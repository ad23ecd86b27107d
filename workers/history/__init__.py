"""The capacity history: the journal projected into DuckDB, and queries on it."""

DATABASE = "capacity.duckdb"
