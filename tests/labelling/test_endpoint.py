import base64
import io
import json
import logging
import math
import os
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

import potstill
from potstill.data.catalog import folder_photos
from potstill.store import PAID_KIND, make_key
from tests.support import COLOURS, read_rows, write_photos

KEY = "sk-Zq81/vLm+T0wX7=pRd4Yh2"


def error(status, message="Not this way", code=None, **headers):
    return status, {"error": {"message": message, "code": code}}, {"Retry-After": "0.001"} | headers


def completion(*tokens, finish="stop", logprobs=True, **message):
    """Each token has a probability of 0.9."""
    scored = {"content": [{"token": token, "logprob": math.log(0.9)} for token in tokens]} if logprobs else None
    message = {"role": "assistant", "content": "".join(tokens)} | message
    return 200, {"choices": [{"index": 0, "message": message, "logprobs": scored, "finish_reason": finish}]}, {}


class ChatApi(BaseHTTPRequestHandler):
    """Follows the documented replies of the chat completions API. `server.fault` may answer in its place."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        address = body["messages"][0]["content"][1]["image_url"]["url"]
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(address.removeprefix("data:image/jpeg;base64,")))))
        colour = ("red", "green", "blue")[np.median(pixels, axis=(0, 1)).argmax()] if pixels.any() else None
        call = SimpleNamespace(path=self.path, headers=self.headers, body=body, colour=colour)
        with self.server.lock:
            self.server.calls.append(call)
            call.number = len(self.server.calls)
        text = {"red": "Red.", "green": "It is **green**", "blue": "blue", None: "red or blue"}[colour]
        status, reply, headers = self.server.fault(call) or completion(text, logprobs="logprobs" in body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    def do_CONNECT(self):
        self.server.calls.append(SimpleNamespace(path=self.path, headers=self.headers))
        self.send_error(502)

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch, tmp_path, cli):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name == "POTSTILL_API_KEY":
            monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatApi) as server:
        server.calls, server.lock = [], threading.Lock()
        server.origin, server.model = f"http://127.0.0.1:{server.server_port}", tmp_path.name
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def label(fault=lambda _: None, url=f"{server.origin}/v1"):
            server.calls, server.fault, table = [], fault, tmp_path / "out.csv"
            table.unlink(missing_ok=True)
            options = ["--classes", "blue,green,red", "--out", table, "--model", server.model, "--url", url]
            result = cli("label", tmp_path / "images", *options)
            result.rows = read_rows(table) if table.exists() else []
            result.labels = [row["label"] for row in result.rows]
            return result

        server.label = label
        yield server
        server.shutdown()


def test_an_endpoint_labels_a_table_on_which_a_run_says_that_it_measures_agreement(api, recipe, tmp_path, cli):
    write_photos(tmp_path, 90)
    Image.new("RGB", (40, 40)).save(tmp_path / "images/dark.png")
    *rows, dark = api.label(lambda call: call.number % 10 == 5 and error((429, 503)[call.number // 10 % 2])).rows
    assert [(row["label"], row["label_confidence"]) for row in rows] == [(name, "0.9") for name in COLOURS] * 30
    assert (dark["label"], dark["review"]) == ("?", "1")
    assert {call.path for call in api.calls} == {"/v1/chat/completions"}
    assert (api.label().code, api.calls) == (0, [])
    data = f"data={{source: {tmp_path / 'out.csv'}, labels: [], group: null}}"
    result = cli("run", recipe, "--set", data, "--out", tmp_path / "run", "--until", "teachers")
    assert "measure agreement with a model" in result.out


@pytest.mark.parametrize(
    ("fault", "photos"),
    [
        (error(400, "Your credit is too low"), 30),
        (error(400, "Your credit is too low"), 4),
        (error(402), 9),
        (error(500), 9),
        (error(429, code="insufficient_quota"), 9),
        (error(429, **{"Retry-After": "86400"}), 9),
        (error(200), 9),
        (completion(""), 9),
    ],
)
def test_a_run_of_errors_stops_and_the_next_run_asks_only_for_the_rest(api, tmp_path, fault, photos):
    write_photos(tmp_path, photos)
    result = api.label(lambda call: call.number > 1 and fault)
    assert (result.code, result.rows, "answers so far are kept" in result.err) == (3, [], True)
    assert len(api.calls) < (15 if fault[0] != 500 else 40)
    assert (api.label().labels, len(api.calls)) == ((list(COLOURS) * 10)[:photos], photos - 1)


@pytest.mark.parametrize(
    "fault",
    [
        error(400),
        error(403),
        error(500),
        completion(""),
        completion("blue", finish="length"),
        completion("<think>It may be blue"),
        completion("<think>It may be blue</think>"),
    ],
)
def test_a_photo_without_an_answer_is_unlabelled_and_asked_about_again(api, tmp_path, fault):
    write_photos(tmp_path, 3)
    for _ in ("first", "resumed"):
        result = api.label(lambda call: call.colour == "blue" and fault)
        assert (result.labels, "0000.jpg" in result.err) == (["?", "green", "red"], True)
    assert (api.label().labels, len(api.calls)) == (list(COLOURS), 1)


def test_many_refused_photos_do_not_keep_a_working_endpoint_from_finishing(api, tmp_path):
    write_photos(tmp_path, 21)
    for _ in ("first", "resumed"):
        assert api.label(lambda call: call.colour != "red" and error(400)).labels == ["?", "?", "red"] * 7


@pytest.mark.parametrize(
    ("fault", "code", "advice", "most_calls"),
    [
        (error(401), 2, "POTSTILL_API_KEY", 1),
        (error(403), 2, "POTSTILL_API_KEY", 12),
        (error(404), 2, "--model", 1),
        (error(400), 3, "--model", 12),
        (error(307, Location="/elsewhere"), 2, "--url", 1),
        ((200, "<html>Not this way</html>", {}), 2, "--url", 1),
    ],
)
def test_a_wrong_key_model_or_address_stops_early(api, tmp_path, fault, code, advice, most_calls):
    write_photos(tmp_path, 20)
    result = api.label(lambda _: fault)
    assert (result.code, "Not this way" in result.err, advice in result.err) == (code, True, True)
    assert len(api.calls) <= most_calls


def test_a_model_that_rejects_logprobs_is_asked_without_them_on_a_resumed_run_too(api, tmp_path):
    for photos in (2, 6):
        write_photos(tmp_path, photos)
        result = api.label(lambda call: "logprobs" in call.body and error(400))
        assert sum("logprobs" in call.body for call in api.calls) == 1
    assert [(row["label"], row["label_confidence"]) for row in result.rows] == [(name, "") for name in COLOURS] * 2


@pytest.mark.parametrize(
    "reply",
    [
        completion("<think>", "blue", " or green", "</th", "ink>", "\n\n", "r", "ed"),
        completion("blue", " or red", "</think>", "r", "ed"),
        completion("blue", " or red", "r", "ed", content="red", reasoning_content="blue or red"),
    ],
)
def test_reasoning_is_no_part_of_the_answer_or_its_confidence(api, tmp_path, reply):
    write_photos(tmp_path, 1)
    (row,) = api.label(lambda _: reply).rows
    assert (row["label"], float(row["label_confidence"] or 0)) == ("red", pytest.approx(0.81))


def test_a_long_rate_limit_is_waited_out_as_the_endpoint_asks(api, tmp_path):
    write_photos(tmp_path, 3)
    result = api.label(lambda call: call.number <= 20 and error(429, **{"Retry-After": "0.005"}))
    assert (result.labels, result.err.count("Waiting out a rate limit, for 0.005 s")) == (list(COLOURS), 1)


def test_classes_that_an_earlier_release_stored_are_reused_and_its_failures_are_asked_again(api, tmp_path, store):
    write_photos(tmp_path, 3)
    prompt = "Which class fits this photo best?\n- blue\n- green\n- red\nAnswer with the class's name alone."
    key = make_key(f"{api.origin}/v1/chat/completions", api.model, prompt)
    stored = np.array([[2, 0.5], [-1, np.nan], [0, np.nan]])
    store.rows(PAID_KIND, key, folder_photos([tmp_path / "images"], store, []).ids, lambda _: [stored], "")
    for calls in (1, 0):
        assert (api.label().labels, len(api.calls)) == (["red", "green", "blue"], calls)


@pytest.mark.parametrize("key", ["", KEY])
def test_only_its_own_key_and_plain_headers_are_sent(api, tmp_path, monkeypatch, key):
    write_photos(tmp_path, 1)
    monkeypatch.setenv("POTSTILL_API_KEY", key)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "foreign")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{api.origin}/foreign")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: foreign\nUser-Agent: foreign\nX-Team: foreign")
    assert api.label(url=f"{api.origin}/v1/chat/completions?api-version=2".replace("//", "//me:foreign@")).code == 0
    (call,) = api.calls
    assert (call.path, "foreign" in str(call.headers)) == ("/v1/chat/completions?api-version=2", False)
    assert call.headers.get("Authorization", "") == (f"Bearer {key}" if key else "")
    assert set(call.headers) - {"Authorization"} == {"Host", "Accept", "Content-Type", "Content-Length", "User-Agent"}


def test_proxy_variables_are_honoured(api, tmp_path, monkeypatch):
    write_photos(tmp_path, 1)
    monkeypatch.setenv("POTSTILL_API_KEY", KEY)
    monkeypatch.setenv("HTTP_PROXY", api.origin)
    assert (api.label().code, api.calls[0].path) == (0, f"{api.origin}/v1/chat/completions")
    monkeypatch.setenv("HTTPS_PROXY", api.origin)
    monkeypatch.setattr("potstill.labelling.chat._FIRST_WAIT_SECONDS", 0)
    assert api.label(url=api.origin.replace("http", "https")).code == 3
    assert {(call.path, call.headers["Authorization"]) for call in api.calls} == {(api.origin[7:], None)}
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (api.label(url=f"{api.origin}/v2").code, api.calls[0].path) == (0, "/v2/chat/completions")


ECHOES = [KEY, KEY[:-4], KEY.upper(), quote(KEY, safe=""), base64.b64encode(f"Bearer {KEY}".encode()).decode()]


@pytest.mark.parametrize("status", [200, 400, 401, 429, 500])
@pytest.mark.parametrize("as_json", [True, False])
def test_credentials_reach_no_message_exception_or_log(api, tmp_path, monkeypatch, capsys, caplog, status, as_json):
    write_photos(tmp_path, 1)
    monkeypatch.setenv("POTSTILL_API_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    said = f"Rejected {' '.join(ECHOES)} hunter2 t0ken-in-query"

    def fault(call):
        headers = {"Retry-After": "0.001" if call.number < 7 else "86400", "X-Request-Id": KEY}
        return status, {"error": {"message": said}} if as_json else said, headers

    api.fault, url = fault, api.origin.replace("//", "//me:hunter2@") + "/v1?key=t0ken-in-query"
    with pytest.raises(potstill.PotstillError, match="Rejected") as raised:
        potstill.label(tmp_path / "images", "red,blue", tmp_path / "out.csv", url=url, model=api.model)
    shown = "".join([*traceback.format_exception(raised.value), *capsys.readouterr(), caplog.text])
    assert [
        secret for secret in ("Zq81", "T0wX7", "ZQ81", ECHOES[-1][12:24], "hunter2", "t0ken") if secret in shown
    ] == []
    assert raised.value.__context__ is None


def test_a_malformed_key_url_or_proxy_is_refused_without_being_shown(api, tmp_path, monkeypatch):
    write_photos(tmp_path, 1)
    results = [api.label(url=f"{start}@127.0.0.1:{api.server_port}") for start in ("me:hunter2", "http://me:hunter2/")]
    monkeypatch.setenv("HTTP_PROXY", f"odd://me:hunter2@127.0.0.1:{api.server_port}")
    results.append(api.label())
    monkeypatch.delenv("HTTP_PROXY")
    monkeypatch.setenv("POTSTILL_API_KEY", "hunter2\nhunter2")
    results.append(api.label())
    assert [(result.code, "hunter2" in result.err) for result in results] == [(2, False)] * 4
