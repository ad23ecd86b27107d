"""The journal between a server and files: export, archive and restore."""
