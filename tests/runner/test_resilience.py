"""A run recovers from signals, concurrent runs, a full disk and corrupt files."""

import errno
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import fakes
from tests.runner.polling import wait_until

EXIT_TIMEOUT_SECONDS = 120


@pytest.fixture
def start_run(scans, pytestconfig):
    """Return a function that starts `vlbench run` in a subprocess, which teardown kills."""
    processes = []

    def start_process(output_directory, options):
        command = [sys.executable, "-m", "tests.runner.instrumented_cli", "run", *options]
        command += ["--dataset", scans, "--plugin", fakes.PLUGIN_PATH, "--out", output_directory]
        process = subprocess.Popen(
            command,
            cwd=pytestconfig.rootpath,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        if process.poll() is None:
            kill_process(process)


def kill_process(process):
    process.kill()
    process.communicate(timeout=EXIT_TIMEOUT_SECONDS)


def assert_exits_successfully(process):
    _, stderr = process.communicate(timeout=EXIT_TIMEOUT_SECONDS)
    assert process.returncode == 0, stderr


def wait_for_event_or_exit(process, log_path, initial_log_size):
    wait_until(
        lambda: log_path.stat().st_size > initial_log_size or process.poll() is not None,
        f"a new event in {log_path}",
    )


def read_reports(output_directory):
    return [(output_directory / name).read_text() for name in ("README.md", "summary.csv")]


def test_run_that_is_killed_twenty_times_matches_an_uninterrupted_run(
    start_run, tmp_path, monkeypatch
):
    options = [
        "--backbone=pixels:delay_seconds=0.05",
        "--adapter=means:delay_seconds=0.05",
        "--shots=1,2,4",
    ]
    rng = random.Random(0)
    log_path = tmp_path / "events.log"
    log_path.touch()
    monkeypatch.setenv("FAKE_LOG", str(log_path))
    for _ in range(20):
        initial_log_size = log_path.stat().st_size
        process = start_run(tmp_path / "killed", options)
        wait_for_event_or_exit(process, log_path, initial_log_size)
        time.sleep(rng.uniform(0, 0.15))  # The jitter varies the operation that is interrupted.
        kill_process(process)
    event_types = {line.split()[0] for line in log_path.read_text().splitlines()}
    assert event_types == {"images", "episode"}

    assert_exits_successfully(start_run(tmp_path / "killed", options))
    monkeypatch.setenv("VLBENCH_CACHE", str(tmp_path / "new-cache"))
    assert_exits_successfully(start_run(tmp_path / "uninterrupted", options))
    assert read_reports(tmp_path / "killed") == read_reports(tmp_path / "uninterrupted")


def test_concurrent_runs_can_use_one_cache_and_output_directory(start_run, run_benchmark, tmp_path):
    options = ["--backbone=pixels", "--adapter=means", "--shots=1,2", "--seeds=2"]
    processes = [start_run(tmp_path / "concurrent", options) for _ in range(2)]
    for process in processes:
        assert_exits_successfully(process)
    assert read_reports(tmp_path / "concurrent") == read_reports(run_benchmark().folder)


def test_sigint_stops_the_training_kernel_and_keeps_completed_results(
    start_run, run_benchmark, tmp_path, monkeypatch
):
    # Fill numba's cache, so that the subprocess does not compile the kernel.
    run_benchmark(adapters=f"linear-probe:{fakes.FAST_PROBE_PARAMS}", out=tmp_path / "warmup")
    marker_path = tmp_path / "kernel-is-running"
    monkeypatch.setenv("KERNEL_MARKER_PATH", str(marker_path))
    # With one validation, only a process exit can stop these millions of steps.
    slow_probe = "linear-probe:steps=8000000,batch_sizes=1,validate_every=9000000,decays=0"
    options = [
        "--backbone=pixels",
        "--adapter=means",
        f"--adapter={slow_probe}",
        "--shots=4",
        "--seeds=200",
    ]
    process = start_run(tmp_path / "out", options)
    wait_until(lambda: marker_path.exists() or process.poll() is not None, "the training kernel")
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 130, stderr
    assert "Traceback" not in stderr
    method_labels = [label for label, _, _ in fakes.read_log_odds(tmp_path / "out")]
    assert method_labels.count("pixels / means") == 200


@pytest.mark.parametrize("directory_name", ["features", "results"])
def test_full_disk_is_reported_and_leaves_no_partial_file(
    cli, scans, tmp_path, cache, monkeypatch, directory_name
):
    write_bytes = Path.write_bytes

    def write_until_disk_full(path, content):
        if directory_name not in path.parts or len(content) < 500:
            return write_bytes(path, content)
        write_bytes(path, content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_until_disk_full)
    result = cli(
        "run",
        f"--dataset={scans}",
        f"--plugin={fakes.PLUGIN_PATH}",
        "--backbone=pixels",
        "--adapter=means",
        "--shots=1",
        f"--out={tmp_path / 'out'}",
    )
    assert result.code == 2
    assert os.strerror(errno.ENOSPC) in result.err
    assert "Free disk space" in result.err
    assert not list(cache.rglob("*.partial"))
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(
    "corrupt_content",
    [
        pytest.param(lambda content: content[: len(content) // 2], id="truncated"),
        pytest.param(lambda content: content[:-3] + b"\1\2\3", id="modified"),
        pytest.param(lambda content: b"", id="empty"),
    ],
)
def test_corrupt_cache_entries_are_recomputed(run_benchmark, tmp_path, cache, corrupt_content):
    adapters = ["means", "zero-shot"]
    first_run = run_benchmark(adapters=adapters)
    for path in filter(Path.is_file, cache.rglob("*")):
        path.write_bytes(corrupt_content(path.read_bytes()))
    second_run = run_benchmark(adapters=adapters, out=tmp_path / "second")
    assert read_reports(second_run.folder) == read_reports(first_run.folder)


@pytest.mark.parametrize("file_prefix", ["pixels_means", "split"])
def test_corrupt_result_file_is_reported_preserved_and_recomputed(run_benchmark, file_prefix):
    first_run = run_benchmark()
    (result_path,) = (first_run.folder / "results").glob(f"{file_prefix}-*")
    result_path.write_bytes(b"corrupt")
    second_run = run_benchmark()
    assert result_path.read_bytes() == b"corrupt"
    assert result_path.name in " ".join(second_run.problems)
    assert second_run.rows == first_run.rows
