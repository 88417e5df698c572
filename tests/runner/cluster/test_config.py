"""Validation of cluster options."""

import os

import pytest

from vlbench import Cluster, ConfigError


@pytest.mark.skipif(os.name == "nt", reason="submitit does not support Windows")
@pytest.mark.parametrize(
    ("cluster_kind", "cluster_options", "message_pattern"),
    [
        ("local", {"account": "lab"}, "--cluster slurm.*account"),
        ("slurm", {"qos": "a\nb"}, r"'qos' = 'a\\nb'"),
        ("slurm", {"options": {"-C": "a100"}}, "'C' = 'a100'"),
        ("slurm", {"options": {"array": "0-3"}}, "--array.*reserved"),
    ],
)
def test_cluster_rejects_invalid_sbatch_options(cluster_kind, cluster_options, message_pattern):
    with pytest.raises(ConfigError, match=message_pattern):
        Cluster(cluster_kind, **cluster_options)


def test_cluster_rejects_windows(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(ConfigError, match=r"--cluster.*Windows"):
        Cluster("local")
