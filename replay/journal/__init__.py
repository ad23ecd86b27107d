"""Journal files: reading, writing, deciding, rebuilding, verifying and redacting them."""
