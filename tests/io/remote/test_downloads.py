"""Tests of `download` against a loopback server."""

import hashlib
import logging
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from tests.io.loopback import serve_files
from tests.io.remote.cache_files import list_nonempty_files
from vlbench import DownloadError, download, prune_cache
from vlbench.io.remote import resumable_http

CONTENT = np.random.default_rng(0).bytes(300_000)
SHA256 = hashlib.sha256(CONTENT).hexdigest()
MD5 = hashlib.md5(CONTENT).hexdigest()
ALL_HEADERS = ("Range", "If-Range", "ETag")
MAX_ATTEMPTS = resumable_http.MAX_RETRIES + 1
TIMEOUT_SECONDS = 60


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(resumable_http, "BACKOFF_FACTOR_SECONDS", 0)
    with serve_files() as server_state:
        server_state.files["a.bin"] = CONTENT
        yield server_state


def start_download_process(server):
    script = f"import vlbench; print(vlbench.download('{server.url}/a.bin', sha256='{SHA256}'))"
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)


def wait_for_partial_file(cache_directory):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not any(path.stat().st_size for path in cache_directory.rglob("*.partial/bytes")):
        assert time.monotonic() < deadline, f"No bytes were written in {TIMEOUT_SECONDS} seconds."
        time.sleep(0.01)


@pytest.mark.parametrize("checksum_options", [{"sha256": SHA256}, {"md5": MD5}, {}])
def test_download_reuses_cached_file(server, checksum_options):
    paths = {download(f"{server.url}/a.bin?download=1", **checksum_options) for _ in range(2)}
    assert [(path.name, path.read_bytes()) for path in paths] == [("a.bin", CONTENT)]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("server_config", "sha256", "expected_term"),
    [
        ({"max_body_bytes": 100_000, "supported_headers": ()}, SHA256, "interrupted"),
        ({"max_body_bytes": 100_000, "supported_headers": ("Range",)}, None, "interrupted"),
        ({"error_statuses": [503] * MAX_ATTEMPTS}, None, "HTTP 503"),
        ({"error_statuses": [None] * MAX_ATTEMPTS}, None, "ConnectionError"),
        ({"files": {"a.bin": CONTENT[::-1]}}, SHA256, SHA256),
        ({"files": {}}, SHA256, "HTTP 404"),
    ],
)
def test_failed_download_leaves_no_file_and_can_be_repeated(
    server, cache, server_config, sha256, expected_term
):
    vars(server).update(server_config)
    with pytest.raises(DownloadError, match=expected_term):
        download(f"{server.url}/a.bin", sha256=sha256)
    assert not list(cache.rglob("a.bin"))

    server.max_body_bytes = None
    server.files = {"a.bin": CONTENT}
    assert download(f"{server.url}/a.bin", sha256=sha256).read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("supported_headers", "sha256"), [(ALL_HEADERS, None), (("Range",), SHA256)]
)
def test_download_resumes_after_each_interruption(server, cache, supported_headers, sha256):
    server.max_body_bytes = 1 << 16
    server.supported_headers = supported_headers
    server.error_statuses = [503, 429]
    assert download(f"{server.url}/a.bin", sha256=sha256).read_bytes() == CONTENT
    assert len(server.body_sizes) == 5
    assert sum(server.body_sizes) == len(CONTENT)
    assert not list(cache.rglob("*.partial"))


def test_download_resumes_after_read_timeout(server, monkeypatch):
    monkeypatch.setattr(resumable_http, "_TIMEOUT_SECONDS", 1)
    server.max_body_bytes = 3 << 16
    server.stall_seconds = TIMEOUT_SECONDS
    assert download(f"{server.url}/a.bin").read_bytes() == CONTENT
    assert sum(server.body_sizes) == len(CONTENT)


def test_download_retries_and_logs_transient_errors(server, caplog):
    server.error_statuses = [None, 502]
    with caplog.at_level(logging.INFO, logger="vlbench"):
        assert download(f"{server.url}/a.bin").read_bytes() == CONTENT
    assert "HTTP 502" in caplog.text


@pytest.mark.parametrize(
    ("status", "expected_request_count"), [(404, 1), (503, MAX_ATTEMPTS), (None, MAX_ATTEMPTS)]
)
def test_download_limits_request_count(server, status, expected_request_count):
    server.error_statuses = [status] * 100
    with pytest.raises(DownloadError, match=r"a\.bin"):
        download(f"{server.url}/a.bin")
    assert len(server.requests) == expected_request_count


def test_prune_cache_deletes_complete_and_partial_downloads(server, cache):
    download(f"{server.url}/a.bin")
    server.max_body_bytes = 100_000
    server.supported_headers = ()
    with pytest.raises(DownloadError, match=r"a\.bin"):
        download(f"{server.url}/a.bin", md5=MD5)
    prune_cache("downloads", older_than=0)
    assert list_nonempty_files(cache / "downloads") == []


@pytest.mark.parametrize(
    "old_content", [CONTENT[::-1], CONTENT[::-1] * 2], ids=["same-length", "longer"]
)
@pytest.mark.parametrize(
    ("supported_headers", "sha256"),
    [(ALL_HEADERS, None), (("Range", "ETag"), None), (("Range",), SHA256)],
)
def test_download_does_not_combine_two_versions(
    server, cache, monkeypatch, old_content, supported_headers, sha256
):
    monkeypatch.setattr(resumable_http, "MAX_RETRIES", 0)
    server.files["a.bin"] = old_content
    server.max_body_bytes = len(old_content) - 100_000
    server.supported_headers = supported_headers
    with pytest.raises(DownloadError, match="interrupted"):
        download(f"{server.url}/a.bin", sha256=sha256)
    assert max(path.stat().st_size for path in list_nonempty_files(cache)) > 100_000

    server.files["a.bin"] = CONTENT
    server.max_body_bytes = None
    assert download(f"{server.url}/a.bin", sha256=sha256).read_bytes() == CONTENT


def test_download_replaces_corrupt_cached_file(server):
    download(f"{server.url}/a.bin", md5=MD5).write_bytes(CONTENT[::-1])
    assert download(f"{server.url}/a.bin", md5=MD5).read_bytes() == CONTENT


def test_download_preserves_user_file_at_target_path(server):
    path = download(f"{server.url}/a.bin", md5=MD5)
    path.write_bytes(b"user data")
    assert download(f"{server.url}/a.bin", md5=MD5).read_bytes() == CONTENT
    backup_paths = path.parent.glob("rejected-*")
    assert [backup_path.read_bytes() for backup_path in backup_paths] == [b"user data"]


def test_download_accepts_file_saved_at_path_in_error_message(server):
    with pytest.raises(DownloadError, match="HTTP 404") as error_info:
        download(f"{server.url}/missing.bin", md5=MD5)
    _, _, target_path = str(error_info.value).partition("save it as ")
    Path(target_path).write_bytes(CONTENT)
    assert download(f"{server.url}/missing.bin", md5=MD5).read_bytes() == CONTENT
    assert len(server.requests) == 1


def test_concurrent_processes_download_once(server, cache):
    server.stall_seconds = 0.5
    server.max_body_bytes = 3 << 16
    processes = [start_download_process(server) for _ in range(2)]
    outputs = {process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in processes}
    assert outputs == {f"{path}\n" for path in list_nonempty_files(cache / "downloads")}
    assert sum(server.body_sizes) == len(CONTENT)


def test_download_resumes_after_process_is_killed(server, cache):
    server.stall_seconds = TIMEOUT_SECONDS
    server.max_body_bytes = 1 << 16
    with start_download_process(server) as process:
        try:
            wait_for_partial_file(cache)
        finally:
            process.kill()

    server.stall_seconds = 0
    server.max_body_bytes = None
    assert download(f"{server.url}/a.bin", sha256=SHA256).read_bytes() == CONTENT
    assert sum(server.body_sizes) == len(CONTENT)
    assert not list(cache.rglob("*.partial"))


def test_download_identifies_itself_as_vlbench(server):
    download(f"{server.url}/a.bin")
    assert server.user_agents == [f"vlbench/{version('vlbench')}"]


@pytest.mark.parametrize(("retry_after_seconds", "expected_delay"), [(20, 20), (86_400, 120)])
def test_download_waits_for_retry_after_up_to_a_limit(
    server, monkeypatch, retry_after_seconds, expected_delay
):
    delays = []
    monkeypatch.setattr("time.sleep", delays.append)
    server.error_statuses = [429]
    server.retry_after_seconds = retry_after_seconds
    assert download(f"{server.url}/a.bin").read_bytes() == CONTENT
    assert [delay for delay in delays if delay] == [expected_delay]
