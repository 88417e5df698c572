"""The vlbench command line, instrumented for the tests that send it signals.

Run it with `python -m tests.runner.instrumented_cli ARGUMENTS`. If KERNEL_MARKER_PATH is set, that
file is created once the linear probe's compiled kernel is past its first step.
"""

import os
import signal
import threading
from pathlib import Path

import numpy as np

from tests.runner.polling import wait_until
from vlbench.cli.app import main
from vlbench.features import extraction
from vlbench.runner import local_executor
lazy from vlbench_probing import kernel


def wait_for_update(array):
    snapshot = array.copy()
    wait_until(lambda: not np.array_equal(array, snapshot), "an optimizer step")


def instrument_kernel(marker_path):
    """Wrap `kernel.train_head`, so that `marker_path` is created while it is training."""
    train_head = kernel.train_head

    def monitor_training(optimizer_state):
        # The kernel checks for cancellation after its first step, so one update is not enough.
        for _ in range(5):
            wait_for_update(optimizer_state)
        marker_path.touch()

    def train_with_monitor(optimizer_state, *arguments):
        threading.Thread(target=monitor_training, args=[optimizer_state], daemon=True).start()
        return train_head(optimizer_state, *arguments)

    kernel.train_head = train_with_monitor


if __name__ == "__main__":
    # A background job inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Frequent flushes make it likely that a signal interrupts a write.
    local_executor._FLUSH_INTERVAL_SECONDS = 0
    extraction._FLUSH_INTERVAL_SECONDS = 0
    extraction.BATCH_SIZE = 4
    if marker_path := os.environ.get("KERNEL_MARKER_PATH"):
        instrument_kernel(Path(marker_path))
    main()
