import errno
import logging
import os
import shutil
import socket
import subprocess
import sys
import time
import traceback

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from potstill.data.images import read
from potstill.data.parallel import fetched_ahead
from potstill.data.photos import fetch_all
from potstill.errors import BadInput, CannotMeasure, UnreadableImage
from potstill.locations import buckets, fetching, files_under, http, local_copy, locate, locate_in, names_below
from potstill.locations.secrets import without_secrets
from potstill.locations.virtual import TooLarge
from tests.locations.servers import web_server

CONTENT = bytes(range(256)) * 40


@pytest.fixture
def url(web):
    (web.folder / "a.jpg").write_bytes(CONTENT)
    return f"{web.url}/a.jpg"


@pytest.mark.parametrize("keep", [True, False])
def test_passing_failures_are_tried_again(web, url, keep):
    web.faults["a.jpg"] = [503, "cut", 429]
    assert read(locate(url), keep) == CONTENT


@pytest.mark.parametrize(
    ("fault", "cause", "requests"),
    [
        (500, "HTTP 500 Internal Server Error, in 4 attempts", 4),
        ("cut", "cut off", 4),
        ("silent", "no answer within 0.1 s", 4),
        ("trickle", "too slowly", 4),
        (404, "HTTP 404", 1),
        (403, "HTTP 403", 1),
        ("huge", "larger than the limit of 512 MB", 1),
    ],
)
def test_a_failed_fetch_gives_its_cause_and_no_secret(web, url, monkeypatch, caplog, fault, cause, requests):
    monkeypatch.setenv("POTSTILL_TIMEOUT", "0.1" if fault in ("silent", "trickle") else "20")
    caplog.set_level(logging.DEBUG)
    web.faults["a.jpg"] = [fault] * 4
    secret = "hush" * 2
    with pytest.raises(UnreadableImage, match=cause) as failure:
        read(locate(f"{url}?token={secret}"))
    assert secret not in "".join(traceback.format_exception(failure.value)) + caplog.text
    assert fault == "silent" or len(web.requests) == requests


def test_a_server_that_wants_fewer_requests_is_waited_for(web, url, monkeypatch):
    monkeypatch.setattr(fetching, "_FURTHER_PAUSES_IF_THROTTLED", (0.001,) * 8)
    web.faults["a.jpg"] = [429] * 11
    assert read(locate(url)) == CONTENT


def test_a_bad_address_is_one_images_failure_but_a_full_disk_is_not(web, url, monkeypatch):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UnreadableImage, match="not a valid address"):
        fetch_all([broken := locate("http://[127.0.0.1/a.jpg")])
        read(broken)
    monkeypatch.setattr("potstill.locations.http._receive", fill_disk)
    with pytest.raises(OSError, match="No space"):
        fetch_all([locate(url)])


def test_an_answer_without_end_stops_at_the_limit(web, url):
    web.faults["a.jpg"] = ["endless"]
    with pytest.raises(TooLarge):
        locate(url).content(2**20, keep=False)


def test_only_what_has_changed_is_fetched_again(web, url):
    for signature in ("one", "two"):
        assert read(locate(f"{url}?X-Amz-Signature={signature}")) == CONTENT
    assert web.sent == ["a.jpg"]
    (web.folder / "a.jpg").write_bytes(b"new")
    assert read(locate(url)) == b"new"
    local_copy(locate(url)).write_bytes(b"damaged")
    assert read(locate(url)) == b"new"
    # Another parameter may name another picture.
    read(locate(f"{url}?token=1"))
    assert len(web.sent) == 4


def test_a_date_shows_a_change_where_the_server_has_no_tags(web, url):
    web.has_tags = False
    os.utime(web.folder / "a.jpg", (1e9, 1e9))
    assert [read(locate(url)), read(locate(url)), len(web.sent)] == [CONTENT, CONTENT, 1]
    (web.folder / "a.jpg").write_bytes(b"new")
    assert read(locate(url)) == b"new"


def test_a_password_goes_only_to_its_own_host(web, url):
    with web_server(web.folder) as other:
        web.faults["a.jpg"] = [f"{other.url}/a.jpg"]
        assert read(locate(url.replace("//", "//me:p%40ss@")), keep=False) == CONTENT
    assert web.requests[0][1]["authorization"] == "Basic bWU6cEBzcw=="
    assert "authorization" not in map(str.lower, other.requests[0][1])


@pytest.mark.skipif(not shutil.which("openssl"), reason="install openssl to make a certificate")
def test_https_needs_a_trusted_certificate(web, url, tmp_path, monkeypatch):
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    (certificate := tmp_path / "own.pem").write_bytes(subprocess.check_output(["openssl", *request.split()]))
    with web_server(web.folder, certificate=certificate) as secure:
        with pytest.raises(UnreadableImage, match="certificate is not trusted"):
            read(locate(f"{secure.url}/a.jpg"))
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        http._pool.cache_clear()
        assert read(locate(f"{secure.url}/a.jpg")) == CONTENT
    http._pool.cache_clear()


def test_a_proxy_is_used(web, url, monkeypatch):
    monkeypatch.setenv("http_proxy", web.url)
    monkeypatch.setenv("no_proxy", "direct.invalid")
    assert read(locate("http://photos.invalid/a.jpg"), keep=False) == CONTENT
    assert web.requests[0][0] == "http://photos.invalid/a.jpg"


def test_a_dead_host_is_not_waited_for_at_each_file():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        base = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(CannotMeasure, match=r"labels\.csv cannot be fetched: the host takes no connection"):
            local_copy(locate(f"{base}/labels.csv"))
        for number in range(fetching._FAILURES_OF_DEAD_HOST):
            with pytest.raises(UnreadableImage) as failure:
                read(locate(f"{base}/{number}.jpg"), keep=False)
    assert "not tried" in str(failure.value)


def test_slow_fetches_overlap_and_keep_their_order():
    def fetch(number):
        time.sleep(0.05 * (number % 3))
        return -number, 1000

    started = time.monotonic()
    results = list(fetched_ahead(fetch, range(300), lambda number: number % 5 > 0))
    assert results == [-number if number % 5 else number for number in range(300)]
    assert time.monotonic() - started < 4  # One after another they take 12 s.


NAMES = ["a b/#1+?.jpg", "a b/deep/ü%20.jpg", "a-b/2.jpg", "top.csv"]


@pytest.mark.parametrize("store", ["web", "s3", "gs"])
def test_folders_are_listed_as_local_ones(store, web, request, monkeypatch):
    for name in [*NAMES, ".hidden/3.jpg"]:
        (web.folder / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (web.folder / "set" / name).write_bytes(name.encode())
    if store == "s3":
        request.getfixturevalue("s3").pipe({f"bucket/set/{name}": name.encode() for name in [*NAMES, ".hidden/3.jpg"]})
    if store == "gs":

        class Imitation(fsspec.get_filesystem_class("memory")):
            protocol, store, pseudo_dirs = "gs", {}, [""]
            _strip_protocol = classmethod(lambda _, path: "/" + path.removeprefix("gs://").strip("/"))

        Imitation().pipe({f"gs://bucket/set/{name}": name.encode() for name in NAMES})
        monkeypatch.setattr(buckets, "_driver", lambda *_: Imitation())
    folder = locate(f"{web.url}/set" if store == "web" else f"{store}://bucket/set")
    files = list(files_under(folder))
    assert ["/".join(names_below(folder, file)) for file in files] == NAMES
    assert [read(file).decode() for file in files] == NAMES
    assert [locate_in(folder, name) for name in NAMES] == files
    assert read(locate_in(files[0].parent, "..\\top.csv")) == b"top.csv"
    assert (folder.is_dir(), files[0].is_dir(), files[0].is_file(), (folder / "no").exists()) == (1, 0, 1, 0)


def test_s3_files_are_fetched_in_blocks_and_only_when_changed(s3, monkeypatch):
    monkeypatch.setattr(buckets, "_BLOCK_BYTES", 4096)
    s3.pipe("bucket/blocks.jpg", CONTENT)
    first = local_copy(locate("s3://bucket/blocks.jpg"))
    assert first.read_bytes() == CONTENT
    written = first.stat().st_mtime_ns
    assert local_copy(locate("s3://bucket/blocks.jpg")).stat().st_mtime_ns == written
    s3.pipe("bucket/blocks.jpg", CONTENT[::-1])
    assert read(locate("s3://bucket/blocks.jpg")) == CONTENT[::-1]
    with pytest.raises(TooLarge):
        locate("s3://bucket/blocks.jpg").content(100, keep=False)
    with pytest.raises(BadInput, match=r"^s3://bucket/x.csv cannot be fetched: credentials belong in the environment"):
        local_copy(locate("s3://key:se/cret@bucket/x.csv"))


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs"), ("hf", "hf")])
def test_a_missing_driver_is_named(scheme, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, buckets.DRIVERS[scheme][1], None)
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: pytest.fail("no store may be opened"))
    buckets._driver.cache_clear()
    with pytest.raises(CannotMeasure, match=rf"{buckets.DRIVERS[scheme][1]}, from potstill's \[{extra}\] extra"):
        read(locate(f"{scheme}://bucket/a.jpg"))


@given(st.text("abcxyzSIG-_", min_size=2, max_size=9), st.sampled_from(["", "/x", "%2F", "==", "@x"]))
def test_no_credential_is_shown(name, tail):
    secret = f"s3cr3t{tail}"
    forms = ["https://me:{s}@host/a.jpg", "https://host:8/a.jpg?id=7&{n}={s}", "https://host/a.jpg#{s}"]
    for form in [*forms, "https://host/a.jpg?{s}", "https://host/a.zip/1.jpg?{n}={s}", "s3://me:{s}@host/a.jpg"]:
        location = locate(form.format(s=secret, n=name))
        shown = f"{location} {location!r} {location.parts} {location.parent} {location.name}"
        assert "s3cr3t" not in shown
        assert "host" in shown
    assert without_secrets(forms[1].format(s=secret, n=name)) == "https://host:8/a.jpg?id=7"
