import io
import json
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import urllib3

from tests.support import photo

MODEL = Path(__file__).parents[1] / "stored/model-v2"
BUDGET = 200_000
# Far beyond the limits that these servers are given, so that only a server that waits on runs into it.
PATIENCE = 20

photo(0).save(_file := io.BytesIO(), "JPEG")
JPEG = _file.getvalue()


@contextmanager
def serving(**limits):
    """The real command, with shorter limits."""
    program = (
        f"from potstill.server import uploads; vars(uploads).update({limits}); "
        "from potstill.cli.main import main; main()"
    )
    command = [sys.executable, "-c", program, "serve", MODEL, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ExitStack() as clients:

        def connect(sent):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
            client.sendall(sent)
            return client

        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)", server.stderr.readline())[1])
            server.connect, server.url = connect, f"http://127.0.0.1:{port}"
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="module")
def server():
    with serving(STALL_SECONDS=1, MAX_HELD_BYTES=BUDGET) as running:
        yield running


def headers(length, path="/predict"):
    return f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode()


def read_until_closed(client):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := client.recv(65536):
            received += chunk
    return received


def trickle(client):
    def send():
        with suppress(OSError):
            while True:
                client.sendall(b"x")
                time.sleep(0.05)

    threading.Thread(target=send, daemon=True).start()
    return client


def send_slowly(client, content, pieces=20):
    step = len(content) // pieces + 1
    for start in range(0, len(content), step):
        time.sleep(0.08)
        client.sendall(content[start : start + step])


def test_silent_clients_are_dropped_and_a_steady_one_is_answered(server):
    starts = [b"", headers(9)[:20], headers(9) + b"x", headers(0, "/nowhere") + b"POST /", headers(9, "/nowhere")]
    silent = [server.connect(start) for start in starts]
    send_slowly(steady := server.connect(headers(len(JPEG))), JPEG)
    assert steady.recv(12) == b"HTTP/1.1 200"
    assert [read_until_closed(client)[9:12] for client in silent] == [b"", b"", b"408", b"404", b"404"]


def test_trickles_that_hold_the_memory_give_way_to_other_clients(server):
    sizes = (1000, BUDGET // 2, BUDGET // 2 - 21_000)
    small, largest, large = (trickle(server.connect(headers(BUDGET) + bytes(size))) for size in sizes)
    # They count as slow once they have had a second to show their pace.
    time.sleep(1.5)
    assert urllib3.request("POST", f"{server.url}/predict", body=JPEG + bytes(40_000), retries=False).status == 200
    assert largest.recv(12) == b"HTTP/1.1 503"
    assert select.select([small, large], [], [], 0)[0] == []
    for client in (small, largest, large):
        client.shutdown(socket.SHUT_RDWR)


def test_a_trickle_runs_out_of_time_but_an_upload_that_keeps_the_pace_does_not():
    with serving(SLOW_UPLOAD_SECONDS=1) as server:
        in_headers, in_body = trickle(server.connect(b"POST /")), trickle(server.connect(headers(10**6) + bytes(10**5)))
        send_slowly(steady := server.connect(headers(len(JPEG) + 20_000)), JPEG + bytes(20_000))
        assert (steady.recv(12), in_body.recv(12)) == (b"HTTP/1.1 200", b"HTTP/1.1 408")
        assert read_until_closed(in_headers) == b""


def test_sigterm_waits_for_a_steady_upload_but_not_for_stalled_or_endless_ones():
    with serving(STALL_SECONDS=600, SHUTDOWN_STALL_SECONDS=1, SHUTDOWN_UPLOAD_SECONDS=3) as server:
        for start in (b"", b"POST /", headers(9) + b"x"):
            server.connect(start)
        trickle(server.connect(headers(10**6)))
        steady = server.connect(headers(len(JPEG)))
        assert urllib3.request("GET", f"{server.url}/health").status == 200
        server.send_signal(signal.SIGTERM)
        send_slowly(steady, JPEG, pieces=8)
        assert json.loads(read_until_closed(steady).partition(b"\r\n\r\n")[2])["predictions"][0]["error"] is None
        assert (server.wait(PATIENCE), server.stderr.read()) == (0, "")


@pytest.mark.parametrize(
    ("parameters", "path"),
    [
        ("filename*=UTF-8''K%C3%BCche%201.jpg", "Küche 1.jpg"),
        ("filename=\"Kuche.jpg\"; filename*=utf-8'de'K%C3%BCche.jpg", "Küche.jpg"),
        ("filename*=iso-8859-1''K%FCche.jpg; filename=Kuche.jpg", "Küche.jpg"),
        ("filename*=nonsense''a%FF.jpg", "a\ufffd.jpg"),
        ('filename="Küche *.jpg"', "Küche *.jpg"),
        ("filename=a.jpg; filename*=b; filename*0=c", "a.jpg"),
    ],
)
def test_an_encoded_file_name_gives_the_path(server, parameters, path):
    form = f"--b\r\nContent-Disposition: form-data; name=f; {parameters}\r\n\r\nx\r\n--b--\r\n".encode()
    kind = {"Content-Type": "multipart/form-data; boundary=b"}
    reply = urllib3.request("POST", f"{server.url}/predict", body=form, headers=kind)
    assert reply.json()["predictions"][0]["path"] == path
