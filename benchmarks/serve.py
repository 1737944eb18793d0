"""The HTTP server on loopback: python benchmarks/serve.py compare|overload MODEL

compare   16 clients against potstill and against a plain FastAPI endpoint, taking turns
overload  five minutes of too many clients, some of them with bad uploads
"""

import argparse
import asyncio
import io
import itertools
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import uvloop
from common import DATA, ROUNDS, publish
from PIL import Image

import potstill
from potstill.data.images import find_images

CLIENTS = 16
BOUNDARY = b"c0ffee5eedc0ffee5eedc0ffee5eed00"


def plain(model, port, threads):
    """What a tutorial would write: an upload, timm's transform and ONNX Runtime, in FastAPI's thread pool."""
    import uvicorn
    from fastapi import FastAPI, UploadFile
    from usual_serving import float_model, plain_session

    from potstill.artifact import Artifact

    app, artifact = FastAPI(), Artifact.open(model)
    with tempfile.TemporaryDirectory() as scratch:
        path, name, transform = float_model(artifact, Path(scratch))
        session, classes = plain_session(path, threads), artifact.manifest.spec.heads[0].classes

    @app.post("/predict")
    def predict(files: UploadFile):
        scores = session.run(None, {name: transform(Image.open(files.file).convert("RGB"))[None].numpy()})[0][0]
        return {"label": classes[scores.argmax()], "scores": scores.tolist()}

    uvicorn.run(app, port=port, log_level="warning", access_log=False)


@contextmanager
def running(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, *map(str, arguments), "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/openapi.json"):
                    break
                time.sleep(0.2)
            yield port, server
        finally:
            server.terminate()


def request(*images, body=None):
    start = b'--%s\r\nContent-Disposition: form-data; name="files"; filename="a.jpg"\r\n\r\n' % BOUNDARY
    body = b"".join(start + image + b"\r\n" for image in images) + b"--%s--\r\n" % BOUNDARY if body is None else body
    lines = (
        b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=%s\r\n" % BOUNDARY
    )
    return lines + b"Content-Length: %d\r\n\r\n" % len(body) + body


async def client(port, jobs, record):
    """Bare sockets, since an HTTP library would take as much of the two cores as the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
    for key, content in jobs:
        started = time.perf_counter()
        try:
            async with asyncio.timeout(60):
                writer.write(content)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            status = int(head.split()[1])
        except (OSError, EOFError):
            status, body = "no answer", b""
            reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
        record(key, status, body, time.perf_counter() - started)
        if status == 503:
            await asyncio.sleep(0.2)
    writer.close()


def load(port, jobs, clients, record):
    async def together():
        await asyncio.gather(*(client(port, jobs, record) for _ in range(clients)))

    uvloop.run(together())


def compare(model):
    paths = list(find_images(DATA / "houses/images"))
    jobs, expected = (
        [request(path.read_bytes()) for path in paths],
        potstill.load(model, precision="fp32").predict(paths),
    )

    def turn(port):
        answers, started = [], time.perf_counter()
        load(port, enumerate(jobs), CLIENTS, lambda *answer: answers.append(answer))
        assert {answer[1] for answer in answers} == {200}
        speed, times = len(jobs) / (time.perf_counter() - started), [1e3 * answer[3] for answer in answers]
        return (speed, *np.percentile(times, [50, 99])), answers

    with (
        running("-m", "potstill", "serve", model, "--precision", "fp32") as (served, _),
        running(__file__, "plain", model, "--threads", 1) as (narrow, _),
        running(__file__, "plain", model, "--threads", 0) as (wide, _),
    ):
        for at, _, body, _ in turn(served)[1]:
            (row,) = json.loads(body)["predictions"]
            for key, value in expected[at].items():
                assert key == "path" or (
                    abs(row[key] - value) < 1e-5 if isinstance(value, float) else row[key] == value
                )
        sides = {"potstill": served, "plain, one model thread": narrow, "plain, a thread per core": wide}
        rounds = np.array([[turn(port)[0] for port in sides.values()] for _ in range(1 + ROUNDS)][1:])
    ratios = rounds[:, :1, 0] / rounds[:, :, 0]
    rows = [
        [name, *(f"{value:.0f}" for value in figures), f"{np.median(ratio):.2f} ({ratio.min():.2f}–{ratio.max():.2f})"]
        for name, figures, ratio in zip(sides, np.median(rounds, axis=0), ratios.T, strict=True)
    ]
    header = ["server", "requests/s", "p50 ms", "p99 ms", "potstill's ratio (range)"]
    publish(f"{CLIENTS} clients, {len(jobs)} photos a round; all answers equal those of predict", header, rows)


def overload(model, minutes=5, clients=200):
    photos = [path.read_bytes() for path in list(find_images(DATA / "houses/images"))[:64]]
    Image.open(io.BytesIO(photos[0])).resize((8660, 5774)).save(large := io.BytesIO(), "JPEG", quality=90)
    Image.new("1", (20_000, 20_000)).save(bomb := io.BytesIO(), "PNG")
    kinds = {
        "one photo": request(photos[1]),
        "eight photos": request(*photos[:8]),
        "50 megapixels": request(large.getvalue()),
        "no image, cut off, 400 megapixels": request(b"text", photos[2][:9000], bomb.getvalue(), photos[3]),
        "too many images": request(*[b"x"] * 101),
        "damaged form": request(body=photos[4]),
    }
    random, statuses, memory, started = np.random.default_rng(0), Counter(), {}, time.monotonic()
    names = itertools.cycle(random.choice(list(kinds), 1000, p=[0.55, 0.25, 0.01, 0.09, 0.05, 0.05]))
    jobs = (
        (name, kinds[name]) for name in itertools.takewhile(lambda _: time.monotonic() < started + 60 * minutes, names)
    )
    with running("-m", "potstill", "serve", model) as (port, server):
        process = psutil.Process(server.pid)

        def record(kind, status, *_):
            statuses[kind, status] += 1
            minute = min(minutes, 1 + int(time.monotonic() - started) // 60)
            memory[minute] = max(memory.get(minute, 0), round(process.memory_info().rss / 1e6))

        load(port, jobs, clients, record)
    rows = [[*key, f"{count:,}"] for key, count in sorted(statuses.items(), key=str)]
    publish(f"{clients} clients; peak MB by minute: {list(memory.values())}", ["upload", "status", "requests"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["compare", "overload", "plain"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--threads", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part == "plain":
        plain(arguments.model, arguments.port, arguments.threads)
    else:
        {"compare": compare, "overload": overload}[arguments.part](arguments.model)


if __name__ == "__main__":
    main()
