"""Polling with a timeout, for tests that observe another process."""

import time


def wait_until(condition, description, timeout_seconds=120, poll_interval_seconds=0.002):
    """Poll `condition` until it is true, or raise a `TimeoutError` that names `description`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout_seconds} s waiting for {description}.")
        time.sleep(poll_interval_seconds)
