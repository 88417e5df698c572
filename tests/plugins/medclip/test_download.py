"""Download of MedCLIP's archive from a local test server."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer
from typing import NamedTuple

import pytest

from vlbench import DownloadError
from vlbench_medclip.backbone import MedClip
from vlbench_medclip.weights import ARCHIVE_URLS

CHECKPOINT_BYTES = bytes(range(256)) * 400


class QueuedResponse(NamedTuple):
    status_code: int
    body: bytes
    content_length: int


def create_archive(member_name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(member_name, CHECKPOINT_BYTES)
    return buffer.getvalue()


def create_response(body):
    return QueuedResponse(200, body, len(body))


ARCHIVE_BYTES = create_archive("pytorch_model.bin")
VALID_RESPONSE = create_response(ARCHIVE_BYTES)
INVALID_RESPONSES = {
    "not found": QueuedResponse(404, b"", 0),
    "truncated archive": create_response(ARCHIVE_BYTES[:5000]),
    "flipped bit": create_response(
        ARCHIVE_BYTES[:5000] + bytes([ARCHIVE_BYTES[5000] ^ 1]) + ARCHIVE_BYTES[5001:]
    ),
    "login page": create_response(b"<html></html>"),
}


@pytest.fixture
def response_queue(monkeypatch):
    """The responses that the server has yet to send, in order."""
    queue = []

    class QueueHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            response = queue.pop(0)
            self.send_response(response.status_code)
            self.send_header("Content-Length", str(response.content_length))
            self.end_headers()
            self.wfile.write(response.body)

        def log_message(self, *_):
            pass

    # HTTPServer would resolve its own host name, which can block.
    with TCPServer(("127.0.0.1", 0), QueueHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host, port = server.server_address
        monkeypatch.setitem(ARCHIVE_URLS, "vit", f"http://{host}:{port}/vit.zip")
        monkeypatch.setenv("no_proxy", host)
        yield queue
        server.shutdown()


def test_checkpoint_is_downloaded_once(response_queue):
    response_queue += [VALID_RESPONSE, VALID_RESPONSE]
    fingerprints = {MedClip().fingerprint() for _ in range(2)}
    assert fingerprints == {hashlib.sha256(CHECKPOINT_BYTES).hexdigest()}
    assert len(response_queue) == 1


@pytest.mark.parametrize("failure", INVALID_RESPONSES)
def test_failed_download_is_not_cached(response_queue, cache, failure):
    response_queue += [INVALID_RESPONSES[failure], VALID_RESPONSE]
    with pytest.raises(DownloadError, match=r"vit\.zip.*weights=FILE"):
        MedClip().fingerprint()
    cached_paths = [*cache.glob("downloads/**/*"), *cache.glob("unpacked/**/*")]
    assert [path for path in cached_paths if path.is_file() and path.stat().st_size] == []
    assert MedClip().checkpoint_path.read_bytes() == CHECKPOINT_BYTES


def test_interrupted_download_is_retried(response_queue):
    response_queue += [VALID_RESPONSE._replace(body=ARCHIVE_BYTES[:5000]), VALID_RESPONSE]
    assert MedClip().checkpoint_path.read_bytes() == CHECKPOINT_BYTES


def test_archive_without_checkpoint_is_downloaded_again(response_queue):
    response_queue += [create_response(create_archive("README")), VALID_RESPONSE]
    with pytest.raises(DownloadError, match=r"no pytorch_model\.bin"):
        MedClip().fingerprint()
    assert MedClip().checkpoint_path.read_bytes() == CHECKPOINT_BYTES
