"""The entry point of `python -m vlbench`."""

from vlbench.cli.app import main

main()
