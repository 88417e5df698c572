"""Fixtures that provide a single-node Slurm, or stubs of its commands."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.runner.polling import wait_until

FIRST_SLURM_PORT = 16817


def is_node_idle(state_directory):
    if not Path(state_directory, "slurmctld.pid").exists():
        return False
    return "idle" in subprocess.run(["sinfo"], capture_output=True, text=True, timeout=60).stdout


@pytest.fixture
def slurm_server(monkeypatch, worker_id):
    """Run a private single-node Slurm on loopback for the duration of a test."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))) or os.geteuid() != 0:
        pytest.skip("a private Slurm requires root, slurm-wlm and munge")
    worker_index = 0 if worker_id == "master" else int(worker_id.removeprefix("gw"))
    port = FIRST_SLURM_PORT + 2 * worker_index
    monkeypatch.setattr("vlbench.runner.cluster.submitit_backend._NFS_TIMEOUT_SECONDS", 0)
    # `tmp_path` can exceed the length limit of a Unix socket path.
    with tempfile.TemporaryDirectory() as state_directory:
        monkeypatch.setenv("SLURM_CONF", f"{state_directory}/slurm.conf")
        # The daemons inherit stdout and stderr, so pytest reports their logs on a failure.
        daemons = subprocess.Popen(
            [Path(__file__).with_name("slurm.sh"), state_directory, str(port)]
        )
        try:
            wait_until(
                lambda: is_node_idle(state_directory),
                "an idle Slurm node",
                timeout_seconds=60,
                poll_interval_seconds=0.5,
            )
            yield
        finally:
            daemons.terminate()
            daemons.wait(timeout=60)


@pytest.fixture
def install_slurm_stubs(tmp_path, monkeypatch):
    """Return a function that stubs Slurm's commands with shell scripts, which run in `tmp_path`."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install_stubs(**scripts_by_command):
        for command_name in ("sbatch", "squeue", "srun", "sacct", "scancel"):
            stub_path = tmp_path / command_name
            script = scripts_by_command.get(command_name, "")
            stub_path.write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
            stub_path.chmod(0o755)

    return install_stubs
