"""The command line: one module per command, each a thin wrapper of the Python API.

All of them are imported for `vlbench --help`, so they import everything but typer lazily.
"""
