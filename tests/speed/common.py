"""Timers, temporary caches and table output for the timing scripts."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import vlbench


class Measurement(NamedTuple):
    """The run times of vlbench and of a baseline on one workload."""

    workload: str
    baseline_name: str
    vlbench_seconds: float
    baseline_seconds: float
    """Zero or NaN if the workload has no baseline."""

    @classmethod
    def from_seconds(cls, workload, vlbench_seconds):
        """Create a measurement without a baseline."""
        return cls(workload, "", vlbench_seconds, 0)


def time_call(function, *args, **kwargs):
    """Call `function`, and return the elapsed seconds and its return value."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def build_command_line(*arguments):
    """Return the argument list that runs `vlbench` with `arguments` in the current interpreter."""
    return [sys.executable, "-m", "vlbench", *map(str, arguments)]


def time_command(*arguments):
    """Run `vlbench` in a subprocess, and return the elapsed seconds and the peak memory in GB."""
    start_time = time.perf_counter()
    with tempfile.TemporaryFile() as log_file:
        process = subprocess.Popen(build_command_line(*arguments), stdout=log_file, stderr=log_file)
        _, wait_status, usage = os.wait4(process.pid, 0)
        log_file.seek(0)
        assert wait_status == 0, log_file.read().decode()
    return time.perf_counter() - start_time, usage.ru_maxrss / 1e6


def measure_api_and_cli(
    workload, *, call_api, cli_arguments, baseline_name, baseline_seconds, baseline_modules
):
    """Time a workload through the Python API and through the CLI, each with an empty cache.

    Args:
        workload: The description of the workload.
        call_api: A function without parameters that runs the workload in this process.
        cli_arguments: The arguments of the equivalent `vlbench` command.
        baseline_name: The description of the baseline.
        baseline_seconds: The baseline's run time in this process, excluding imports.
        baseline_modules: The names of the modules that the baseline imports. The time to start
            Python and import them is added to `baseline_seconds` in the comparison with the CLI.

    Yields:
        The `Measurement` of the API, then that of the CLI.
    """
    with create_temporary_workspace():
        api_seconds, _ = time_call(call_api)
    yield Measurement(f"{workload}, Python", baseline_name, api_seconds, baseline_seconds)

    import_command = [sys.executable, "-c", f"import {', '.join(baseline_modules)}"]
    startup_seconds, _ = time_call(subprocess.run, import_command, check=True)
    with create_temporary_workspace():
        cli_seconds, _ = time_command(*cli_arguments)
    yield Measurement(
        f"{workload}, command", baseline_name, cli_seconds, startup_seconds + baseline_seconds
    )


def preload_functions(*function_names):
    """Resolve the lazy imports of these `vlbench` functions, to exclude them from the timings."""
    for function_name in function_names:
        getattr(vlbench, function_name)


@contextmanager
def create_temporary_workspace():
    """Yield a temporary directory, with VLBENCH_CACHE set to an empty cache inside it."""
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, VLBENCH_CACHE=f"{directory}/cache"),
    ):
        yield Path(directory)


def print_measurements(measurements):
    """Print each `Measurement`, or tuple of the same fields, as a row of a Markdown table."""
    for workload, baseline_name, vlbench_seconds, baseline_seconds in measurements:
        baseline_cells = ["", "", ""]
        if baseline_seconds > 0:
            baseline_cells = [
                baseline_name,
                f"{_format_number(baseline_seconds)} s",
                f"{_format_number(baseline_seconds / vlbench_seconds)}x",
            ]
        cells = [workload, f"{_format_number(vlbench_seconds)} s", *baseline_cells]
        print(f"| {' | '.join(cells)} |", flush=True)


def _format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
