"""An HTTP file server on the loopback interface, with fault injection, for download tests."""

import threading
import time
import zlib
from collections.abc import Collection
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class ServerState:
    """The configuration and request log of a server. Tests may modify it while the server runs."""

    url: str = ""
    files: dict[str, bytes] = field(default_factory=dict)
    """The content to serve, by path without the leading slash."""
    supported_headers: Collection[str] = ("Range", "If-Range", "ETag")
    error_statuses: list[int | None] = field(default_factory=list)
    """The statuses of the next responses. None closes the connection without a response."""
    max_body_bytes: int | None = None
    """The number of bytes after which each response body is truncated."""
    stall_seconds: float = 0
    """The delay between sending a body and closing the connection."""
    requests: list[str] = field(default_factory=list)
    """The path of each request received."""
    user_agents: list[str] = field(default_factory=list)
    retry_after_seconds: int | None = None
    """The Retry-After header of error responses."""
    body_sizes: list[int] = field(default_factory=list)
    """The number of bytes sent in each successful response."""


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        state = self.server.state
        state.requests.append(self.path)
        state.user_agents.append(self.headers["User-Agent"])
        file_name, _, _ = self.path.removeprefix("/").partition("?")
        if state.error_statuses:
            status = state.error_statuses.pop(0)
            if state.retry_after_seconds is not None:
                self.send_response(status)
                self.send_header("Retry-After", str(state.retry_after_seconds))
                self.send_header("Content-Length", "0")
                self.end_headers()
            elif status is not None:
                self.send_error(status)
        elif file_name in state.files:
            self._send_file(state, state.files[file_name])
        else:
            self.send_error(404)

    def _send_file(self, state, content):
        etag = f'"{zlib.crc32(content)}"'
        headers = {
            name: self.headers[name] for name in state.supported_headers if name in self.headers
        }
        offset = 0
        if "Range" in headers and headers.get("If-Range", etag) == etag:
            offset = int(headers["Range"].removeprefix("bytes=").removesuffix("-"))
            if offset >= len(content):
                self.send_error(416)
                return
        self.send_response(206 if offset else 200)
        if offset:
            self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
        if "ETag" in state.supported_headers:
            self.send_header("ETag", etag)
        self.send_header("Content-Length", str(len(content) - offset))
        self.end_headers()
        body = content[offset:][: state.max_body_bytes]
        state.body_sizes.append(len(body))
        self.wfile.write(body)
        time.sleep(state.stall_seconds)

    def log_message(self, *_):
        pass


@contextmanager
def serve_files():
    """Run a server in a background thread, and yield its `ServerState`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _RequestHandler) as server:
        server.state = ServerState(url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(
            target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        ).start()
        try:
            yield server.state
        finally:
            server.shutdown()
