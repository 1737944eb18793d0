import io
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import urllib3
import uvicorn

import potstill
from potstill.server.app import make_app
from tests.support import COLOURS, photo


def jpeg(seed=0, colour="red", **options):
    photo(seed, colour, **options).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def post(url, *images, **options):
    fields = [("files", (f"{at}.jpg", image)) for at, image in enumerate(images)]
    return urllib3.request("POST", url, fields=fields or None, retries=False, timeout=30, **options)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def metric(url, name):
    return float(
        re.search(rf"^potstill_{re.escape(name)} (.*)", urllib3.request("GET", f"{url}/metrics").data.decode(), re.M)[1]
    )


@contextmanager
def serving(model, token=None, queue=256):
    """With a gate before the model, which a test can close to let requests pile up."""
    predictor, gate, batches = potstill.load(model, device="cpu", threads=1), threading.Event(), []
    run = predictor.runner.run
    predictor.runner.run = lambda pixels, exclusive: (batches.append(len(pixels)), gate.wait(), run(pixels))[-1]
    gate.set()
    server = uvicorn.Server(uvicorn.Config(make_app(predictor, token, queue), log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            yield SimpleNamespace(url=url, gate=gate, batches=batches, server=server, predictor=predictor)
        finally:
            gate.set()
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def url(trained):
    with serving(trained.model) as server:
        yield server.url


def test_answers_equal_those_of_predict_and_a_bad_image_fails_alone(url, trained):
    images = [jpeg(1, "blue"), b"no image", jpeg(2, "green", size=(8660, 5774)), jpeg()[:400], b""]
    rows, expected = (
        post(f"{url}/predict", *images).json()["predictions"],
        potstill.load(trained.model, device="cpu").predict(images),
    )
    assert [bool(row["error"]) for row in rows] == [False, True, False, True, True]
    for at, (row, wanted) in enumerate(zip(rows, expected, strict=True)):
        assert row == {key: pytest.approx(value, abs=1e-6) for key, value in wanted.items()} | {"path": f"{at}.jpg"}
    assert post(f"{url}/predict", body=images[0]).json()["predictions"][0]["colour"] == "blue"


def test_it_describes_itself(url):
    assert urllib3.request("GET", f"{url}/health").json() == {"status": "ok"}
    assert urllib3.request("GET", f"{url}/model").json()["heads"][0]["classes"] == list(COLOURS)
    assert (
        "multipart/form-data"
        in urllib3.request("GET", f"{url}/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]["content"]
    )
    post(f"{url}/predict", jpeg())
    before = metric(url, 'images_total{outcome="labelled"}')
    post(f"{url}/predict", jpeg(), jpeg())
    assert metric(url, 'images_total{outcome="labelled"}') == before + 2


def test_it_names_the_model_that_it_serves(url, trained):
    assert urllib3.request("GET", f"{url}/model").json()["id"] == trained.summary["model_id"]


def test_bad_requests_get_a_status_and_a_reason(url, table, monkeypatch):
    path, form = str(table.parent / "images/0001.jpg"), {"Content-Type": "multipart/form-data; boundary=b"}
    replies = [
        post(f"{url}/predict"),
        post(f"{url}/predict", body=jpeg(), headers=form),
        post(f"{url}/predict", body=b"--b\r\n\r\nhalf", headers=form),
        post(f"{url}/predict", body=jpeg(), headers={"Content-Type": "multipart/form-data"}),
        post(f"{url}/tour?count=red", jpeg()),
        post(f"{url}/predict", json={"path": path}),
        post(f"{url}/predict", *[b"x"] * 101),
    ]
    monkeypatch.setattr("potstill.server.uploads.MAX_REQUEST_BYTES", 5000)
    replies += [post(f"{url}/predict", body=body) for body in (bytes(5001), iter([bytes(3000)] * 2))]
    assert [reply.status for reply in replies] == [400] * 5 + [415] + [413] * 3
    assert all(reply.json()["detail"].endswith(".") for reply in replies)
    assert post(f"{url}/predict", body=path.encode()).json()["predictions"][0]["error"].startswith("not an image")


def test_waiting_requests_are_batched_a_full_queue_answers_503_and_shutdown_finishes_the_rest(trained):
    with serving(trained.model, queue=5) as instance, ThreadPoolExecutor(5) as clients:
        instance.gate.clear()
        waiting = [clients.submit(post, f"{instance.url}/predict", jpeg())]
        wait_for(lambda: instance.batches)
        waiting += [clients.submit(post, f"{instance.url}/predict", jpeg(seed, "blue")) for seed in range(4)]
        wait_for(lambda: metric(instance.url, "queued_images") == 5)
        refused = post(f"{instance.url}/predict", jpeg())
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        instance.server.should_exit = True
        wait_for(lambda: not instance.server.servers[0].is_serving())
        instance.gate.set()
        assert [reply.result().json()["predictions"][0]["colour"] for reply in waiting] == ["red"] + ["blue"] * 4
        assert instance.batches == [1, 4]


def test_a_failing_model_answers_500_and_the_server_goes_on(trained):
    with serving(trained.model) as instance:
        run, instance.predictor.runner.run = instance.predictor.runner.run, None
        answer = post(f"{instance.url}/predict", jpeg())
        assert (answer.status, answer.headers["Connection"], "log" in answer.json()["detail"]) == (500, "close", True)
        instance.predictor.runner.run = run
        assert post(f"{instance.url}/predict", jpeg()).status == 200


def test_the_server_tours_as_the_command_does(url, trained, tmp_path):
    images = [jpeg(seed, colour) for seed, colour in enumerate(["red", "red", "red", "blue"])]
    for at, image in enumerate(images):
        (tmp_path / f"{at}.jpg").write_bytes(image)
    (expected,) = potstill.tour(trained.model, tmp_path, counts={"red": 2}, device="cpu")["listings"]
    photos = post(f"{url}/tour?count=red=2", *images).json()["photos"]
    assert [row["room"] for row in photos] == [row["room"] for row in expected["photos"]]
    assert {row["room"] for row in photos} == {"Red 1", "Red 2", "Blue"}


def test_the_page_shows_the_tags_and_rooms_of_dropped_photos(trained, page):
    with serving(trained.model, token="sesame") as instance:
        page.goto(instance.url)
        page.fill("#token", "sesame")
        dropped = """bytes => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "<script>alert(1)</script>.jpg"));
            document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }"""
        page.evaluate(dropped, list(jpeg(1, "green")))
        assert re.match(r"colour: green \d+%\ntags: .*\n<script>alert", page.inner_text("figure"))
        page.check("#tour")
        assert page.inner_text("#results h3") == "Green"
        page.set_input_files("#files", [{"name": "a.jpg", "mimeType": "image/jpeg", "buffer": jpeg(2, "blue")}])
        page.wait_for_selector("text=Blue")
        assert all(address.startswith(instance.url) for address in page.requests)


def test_the_command_listens_on_loopback_asks_for_its_token_and_ends_cleanly(trained):
    without_pytorch = "import sys; sys.modules['torch'] = None; from potstill.cli.main import main; main()"
    command = [
        sys.executable,
        "-c",
        without_pytorch,
        "serve",
        trained.model,
        "--port",
        "0",
        "--token",
        "sesame",
        "--device",
        "cpu",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            tokens = [{"Authorization": given} for given in ("", "Bearer wrong", "Bearer sésame", "bearer sesame")]
            assert [post(f"{url}/predict", jpeg(), headers=headers).status for headers in tokens] == [
                401,
                401,
                401,
                200,
            ]
            assert [urllib3.request("GET", f"{url}/{path}").status for path in ("health", "model", "metrics")] == [
                200,
                401,
                401,
            ]
        finally:
            server.send_signal(signal.SIGTERM)
        assert (server.wait(30), server.stderr.read()) == (0, "")
