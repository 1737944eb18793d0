"""A web server, and imitations of S3 and of the Hugging Face Hub, all on 127.0.0.1."""

import json
import logging
import ssl
import threading
import time
import zlib
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path).lstrip("/")
        server.requests.append((self.path, dict(self.headers)))
        time.sleep(server.delay)
        fault = server.faults[name].pop(0) if server.faults[name] else None
        file = server.folder / name
        if isinstance(fault, int):
            return self.send_error(fault, f"No, {self.path}")
        if fault == "silent":
            return server.stopping.wait(5)
        if fault and fault.startswith("http"):
            return self.answer(302, b"", Location=fault)
        if not file.is_file() or not server.has_tags:
            server.sent += [name] if file.is_file() and "If-Modified-Since" not in self.headers else []
            return super().do_GET()
        content = file.read_bytes()
        tag = f'"{zlib.crc32(content)}"'
        if self.headers["If-None-Match"] == tag:
            return self.answer(304, b"", ETag=tag)
        server.sent.append(name)
        return self.answer(200, content, fault, ETag=tag)

    def answer(self, status, content, fault=None, **headers):
        self.send_response(status)
        length = {"huge": 2**40}.get(fault, len(content))
        for name, value in (headers if fault == "endless" else headers | {"Content-Length": length}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.close_connection = bool(fault)
        with suppress(ConnectionError):
            while fault in ("endless", "trickle") and not self.server.stopping.wait(0.02 * (fault == "trickle")):
                self.wfile.write(b"x" if fault == "trickle" else content)
            self.wfile.write(content[: len(content) // 2] if fault else content)

    def log_message(self, *_):
        pass


class HubHandler(Handler):
    """The Hugging Face Hub's calls for listing and reading one data set, which is the server's folder."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if "/resolve/main/" in path:
            self.path = quote(path.partition("/resolve/main")[2])
            return super().do_GET()
        if "/tree/main" not in path:
            return self.answer(200, b'{"id": "owner/name"}')
        folder = self.server.folder / path.partition("/tree/main")[2].strip("/")
        return self.describe(sorted(folder.glob("**/*" if "recursive=true" in self.path.lower() else "*")))

    def do_POST(self):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.describe([self.server.folder / name for name in asked if (self.server.folder / name).exists()])

    def describe(self, paths):
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": path.relative_to(self.server.folder).as_posix(),
                "size": path.stat().st_size,
                "oid": str(path.stat().st_mtime_ns),
            }
            for path in paths
        ]
        self.answer(200, json.dumps(entries).encode())


class WebServer(ThreadingHTTPServer):
    """Serves a folder, with index pages. `faults` lists by file what happens to its next requests."""

    request_queue_size = 256

    def __init__(self, folder, handler):
        super().__init__(("127.0.0.1", 0), lambda *arguments: handler(*arguments, directory=folder))
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.delay, self.has_tags, self.faults = 0, True, defaultdict(list)
        self.requests, self.sent = [], []
        self.stopping = threading.Event()

    def handle_error(self, *_):
        pass


@contextmanager
def web_server(folder, handler=Handler, certificate=None):
    with WebServer(folder, handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.stopping.set()
        server.shutdown()


@contextmanager
def s3_server():
    """Yield fsspec's driver for moto's server. Meanwhile every `s3://` goes there, with made-up credentials."""
    from moto.server import ThreadedMotoServer

    from potstill.locations import buckets

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "made-up-key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-secret")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            patch.setenv(name, endpoint)
        import fsspec

        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        buckets._driver.cache_clear()
        try:
            yield fsspec.filesystem("s3", use_listings_cache=False)
        finally:
            buckets._driver.cache_clear()
            server.stop()
