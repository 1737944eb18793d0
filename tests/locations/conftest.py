import socket
from collections import defaultdict

import pytest

from potstill.locations import fetching
from tests.locations.servers import s3_server, web_server


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(fetching, "_PAUSES", (0.001, 0.001, 0.001))
    monkeypatch.setattr(fetching, "_HEALTH", defaultdict(fetching._Health))


@pytest.fixture(autouse=True)
def only_this_machine(monkeypatch):
    """A driver that falls back to its default endpoint must fail the test before it looks that up or connects."""
    look_up, connect, refused = socket.getaddrinfo, socket.socket.connect, []

    def check(host):
        if host != "127.0.0.1":
            refused.append(host)
            raise RuntimeError(f"{host} is not this machine")

    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest, **more: check(host) or look_up(host, *rest, **more))
    monkeypatch.setattr(socket.socket, "connect", lambda self, address: check(address[0]) or connect(self, address))
    yield
    assert not refused


@pytest.fixture
def web(tmp_path):
    (tmp_path / "web").mkdir()
    with web_server(tmp_path / "web") as server:
        yield server


@pytest.fixture(scope="package")
def s3():
    with s3_server() as driver:
        driver.mkdir("bucket")
        yield driver
