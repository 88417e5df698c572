"""A helper that lists the files that a download or extraction wrote."""


def list_nonempty_files(directory):
    """Return the sorted files under `directory`, without empty ones such as locks and markers."""
    return sorted(path for path in directory.rglob("*") if path.is_file() and path.stat().st_size)
