"""Hashing, atomic writes, cache paths, progress bars and threads."""
