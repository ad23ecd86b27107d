"""The command line. Each module holds one family of commands and is imported only when used."""
