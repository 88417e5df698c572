"""Executes plans, in this process or as cluster jobs, and stores their results."""
