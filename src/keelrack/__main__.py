"""`python -m keelrack`."""

from keelrack.cli.main import main

main()
