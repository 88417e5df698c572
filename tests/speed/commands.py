"""Time the latency and scaling of the CLI: `python -m tests.speed.commands`."""

import signal
import subprocess
import time

from tests import fakes
from tests.speed.common import (
    Measurement,
    build_command_line,
    create_temporary_workspace,
    print_measurements,
    time_call,
    time_command,
)

BENCHMARK = "demo"
INTERRUPT_DELAY_SECONDS = 3
SIGINT_EXIT_CODE = 130


def time_fastest_run(*arguments, repeat_count=5):
    """Return the minimum seconds of `repeat_count` runs of a `vlbench` command."""
    timings = (time_command(*arguments) for _ in range(repeat_count))
    return min(seconds for seconds, _ in timings)


def time_interrupt(progress_prefix, *arguments):
    """Return the seconds from SIGINT to the exit of a `vlbench` command.

    The signal is sent `INTERRUPT_DELAY_SECONDS` after the first line of standard error that starts
    with `progress_prefix`.
    """
    command_line = build_command_line(*arguments)
    with subprocess.Popen(command_line, stderr=subprocess.PIPE, text=True) as process:
        while not process.stderr.readline().startswith(progress_prefix):
            assert process.poll() is None, f"vlbench exited without printing '{progress_prefix}'"
        time.sleep(INTERRUPT_DELAY_SECONDS)
        process.send_signal(signal.SIGINT)
        seconds, exit_code = time_call(process.wait)
    assert exit_code == SIGINT_EXIT_CODE, f"Expected exit code {SIGINT_EXIT_CODE}, got {exit_code}"
    return seconds


def measure_latency():
    # Subprocesses would inherit an ignored SIGINT, as in a background shell job.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with create_temporary_workspace() as directory:
        run_arguments = ["run", BENCHMARK, "--out", directory / "demo"]
        digits_arguments = ["run", BENCHMARK, "--dataset", "digits", "--out", directory / "digits"]
        time_command("list", "siglip")  # Warmup.
        seconds_by_workload = {
            "`vlbench --help`": time_fastest_run("--help"),
            "`vlbench list`": time_fastest_run("list"),
            f"`vlbench run {BENCHMARK}`, empty cache": time_fastest_run(
                *run_arguments, repeat_count=1
            ),
            "Cached rerun": time_fastest_run(*run_arguments, repeat_count=2),
            "Cached rerun, adding `prototype`": time_fastest_run(
                *run_arguments, "--adapter", "prototype", repeat_count=1
            ),
            "Ctrl-C in the probe kernel": time_interrupt(
                "Episodes", *run_arguments, "--adapter", "linear-probe:steps=900000"
            ),
            "Ctrl-C while encoding": time_interrupt("Encoding:", *digits_arguments),
        }
    for workload, seconds in seconds_by_workload.items():
        yield Measurement.from_seconds(workload, seconds)


def measure_scaling(image_counts=(10_000, 100_000)):
    """Time runs that validate, split, encode, and train or test on every image."""
    for image_count in image_counts:
        with create_temporary_workspace() as directory:
            images_per_class = image_count // len(fakes.CLASSES) + 1
            manifest_path = fakes.write_scans(directory / "scans", images_per_class)
            arguments = ["--dataset", manifest_path, "--plugin", fakes.PLUGIN_PATH]
            arguments += ["--backbone", "pixels", "--adapter", "means"]
            arguments += ["--shots", "all", "--seeds", 1, "--out", directory / "out"]
            seconds, peak_gb = time_command("run", *arguments)
        workload = f"A run on {image_count:,} images of 12 px ({peak_gb:.2f} GB)"
        yield Measurement.from_seconds(workload, seconds)


if __name__ == "__main__":
    print_measurements(measure_latency())
    print_measurements(measure_scaling())
