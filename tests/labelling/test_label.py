import base64
import io
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

import potstill
from potstill.labelling import prompted
from potstill.labelling.judges import Judge
from potstill.labelling.zero_shot import label_scores
from potstill.spec import Head
from tests.support import COLOURS, photo, pretrained, read_rows, write_photos


def test_siglip_labels_from_descriptions_and_keeps_a_corrected_table(tmp_path, cli):
    (photos := tmp_path / "photos").mkdir()
    for name in COLOURS:
        Image.new("RGB", (64, 64), name).save(photos / f"{name}.png")
    teachers = f"teachers=[{pretrained('google/siglip-base-patch16-224').name}]"
    command = ["label", photos, "--classes", "red, green,c3", "--describe", "c3=blue", "--out", tmp_path / "out/t.csv"]
    for _ in ("first", "repeated"):
        result = cli(*command, "--set", teachers, "--device", "cpu")
        assert (result.code, "Most worth a look" in result.out) == (0, True)
    rows = read_rows(tmp_path / "out/t.csv")
    assert [row["label"] for row in rows] == ["c3", "green", "red"]
    assert all(Image.open(row["path"]) and row["labelled_by"].startswith("model: siglip") for row in rows)
    corrected = (tmp_path / "out/t.csv").read_text().replace("c3", "red")
    (tmp_path / "out/t.csv").write_text(corrected)
    assert (cli(*command).code, (tmp_path / "out/t.csv").read_text()) == (2, corrected)


def test_self_training_corrects_a_class_whose_name_works_badly():
    random, truth = np.random.default_rng(0), np.arange(300) % 3
    features = 4 * np.eye(8)[truth] + random.normal(size=(300, 8))
    zero_shot = (np.eye(3)[truth] * [3, 3, 1.5] + random.normal(size=(300, 3))).astype(np.float32)
    judges = [Judge(torch.tensor(features, dtype=torch.float32), None, zero_shot)]
    head = Head(name="h", kind="single", classes=tuple("abc"))
    plain, refined = (
        (label_scores(head, judges, np.arange(300), refine).argmax(1) == truth).mean() for refine in (False, True)
    )
    assert plain < 0.92 < 0.96 < refined


class ChatApi(BaseHTTPRequestHandler):
    """Follows the documented replies of the chat completions API. `server.fault` may answer in its place."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.path, self.headers["Authorization"], body))
        if fault := self.server.fault(len(self.server.calls), body):
            status, reply = fault[0], {"error": {"message": fault[1], "type": "error", "param": None, "code": None}}
        else:
            address = body["messages"][0]["content"][1]["image_url"]["url"]
            pixels = np.asarray(
                Image.open(io.BytesIO(base64.b64decode(address.removeprefix("data:image/jpeg;base64,"))))
            )
            text = (
                ("Red.", "It is **green**", "blue")[np.median(pixels, axis=(0, 1)).argmax()]
                if pixels.any()
                else "red or blue"
            )
            tokens = (
                {"content": [{"token": text, "logprob": math.log(0.9), "top_logprobs": []}]}
                if body.get("logprobs")
                else None
            )
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "logprobs": tokens}
            status, reply = 200, {"object": "chat.completion", "choices": [choice | {"finish_reason": "stop"}]}
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch, tmp_path, cli):
    monkeypatch.setattr(prompted, "_RETRY", prompted._RETRY.new(backoff_factor=0))
    monkeypatch.setenv("OPENAI_API_KEY", "meant for another provider")
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatApi) as server:
        server.calls, server.fault = [], lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = ["--classes", "blue,green,red", "--out", tmp_path / "out.csv", "--model", tmp_path.name]
        server.label = lambda: cli(
            "label", tmp_path / "images", *options, "--url", f"http://127.0.0.1:{server.server_port}/v1"
        )
        yield server
        server.shutdown()


def test_an_endpoint_labels_a_table_on_which_a_run_says_that_it_measures_agreement(api, recipe, tmp_path, cli):
    write_photos(tmp_path, 90)
    Image.new("RGB", (40, 40)).save(tmp_path / "images/dark.png")
    api.fault = lambda call, _: call % 10 == 5 and ((429, "Rate limit reached"), (503, "Overloaded"))[call // 10 % 2]
    assert api.label().code == 0
    *rows, dark = read_rows(tmp_path / "out.csv")
    assert [(row["label"], row["label_confidence"]) for row in rows] == [(name, "0.9") for name in COLOURS] * 30
    assert (dark["label"], dark["review"]) == ("?", "1")
    assert {call[:2] for call in api.calls} == {("/v1/chat/completions", None)}
    data = f"data={{source: {tmp_path / 'out.csv'}, labels: [], group: null}}"
    result = cli("run", recipe, "--set", data, "--out", tmp_path / "run", "--until", "teachers")
    assert "measure agreement with a model" in result.out


def test_retries_are_bounded_and_a_second_call_asks_only_for_the_rest(api, tmp_path):
    write_photos(tmp_path, 12)
    api.fault = lambda call, _: call > 1 and (500, "The server had an error")
    result = api.label()
    assert (result.code, "tried 6 times" in result.err, (tmp_path / "out.csv").exists()) == (3, True, False)
    assert len(api.calls) <= 1 + 6 * 11
    api.calls, api.fault = [], lambda *_: None
    assert (api.label().code, len(api.calls)) == (0, 11)


@pytest.mark.parametrize(("status", "advice"), [(401, "POTSTILL_API_KEY"), (404, "--model"), (400, "--model")])
def test_a_wrong_key_or_model_stops_at_once(api, tmp_path, monkeypatch, status, advice):
    write_photos(tmp_path, 12)
    monkeypatch.setenv("POTSTILL_API_KEY", "secret")
    api.fault = lambda *_: (status, "Not this way")
    result = api.label()
    assert (result.code, "Not this way" in result.err, advice in result.err, "secret" in result.err) == (
        2,
        True,
        True,
        False,
    )
    assert [call[1] for call in api.calls] == ["Bearer secret"] * (1 + (status == 400))


def test_a_model_without_probabilities_and_a_refused_image(api, tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(2):
        photo(number).save(tmp_path / f"images/{number}.jpg")
    api.fault = lambda call, body: ("logprobs" in body or call == 3) and (400, "Unsupported")
    assert api.label().code == 0
    assert [(row["label"], row["label_confidence"]) for row in read_rows(tmp_path / "out.csv")] == [
        ("red", ""),
        ("?", ""),
    ]


def test_bad_classes_are_refused_before_any_work(tmp_path):
    for classes in ("kitchen", "a,A", "a|b,c"):
        with pytest.raises(potstill.PotstillError, match="class"):
            potstill.label(tmp_path, classes)
