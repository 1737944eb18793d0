"""Fetching a backbone from an imitation of the hub on this machine."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

from potstill.errors import BadInput
from potstill.models.sources import fetch

COMMIT, NAME = "1" * 40, "someone/tiny"


@pytest.fixture
def hub(backbones, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in (backbones / "vit").iterdir()}
    state = SimpleNamespace(requests=0, cut_off=False)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            name = self.path.rpartition("/")[2]
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": COMMIT} for file in files]
            model = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            body = files.get(name) or json.dumps(tree if "/tree/" in self.path else model).encode()
            etag = hashlib.sha256(body).hexdigest()
            lost = state.cut_off and self.command == "GET" and name.endswith(".safetensors")
            self.send_response(200)
            for header in (("ETag", etag), ("X-Repo-Commit", COMMIT), ("Content-Length", len(body) >> lost)):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body[: len(body) >> lost] * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        here = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        download = partial(huggingface_hub.snapshot_download, **here)
        monkeypatch.setattr("potstill.models.sources.snapshot_download", download)
        yield state
        server.shutdown()


def test_a_cut_off_download_is_named_never_used_and_cured_by_a_rerun(hub, backbones):
    hub.cut_off = True
    with pytest.raises(BadInput, match=f"{NAME}.*cannot be fetched"):
        fetch(NAME)
    hub.cut_off = False
    assert fetch(NAME).key == fetch(str(backbones / "vit")).key


def test_a_downloaded_backbone_needs_no_network(hub):
    first, asked = fetch(NAME), hub.requests
    assert (fetch(NAME), hub.requests) == (first, asked)
