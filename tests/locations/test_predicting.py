import csv
import io
import json
import tempfile

import pandas
import polars
import pytest

import potstill
from tests.handmade import colour, handmade, tags
from tests.locations import packing


@pytest.fixture(scope="module")
def photos():
    return packing.some_photos(12)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return handmade(tmp_path_factory.mktemp("handmade") / "model", colour(), tags())


def csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_a_table_of_urls_gives_a_row_each_with_its_ids(model, photos, web, tmp_path, cli):
    names = list(packing.class_folders(photos))
    packing.write_folder(web.folder, photos)
    web.faults[names[1]], web.faults[names[2]] = [500] * 99, ["cut"]
    urls = [f"{web.url}/{name}?sig=hushhush" for name in [*names[:4], "absent.jpg"]]
    ids = [f"{number:03}" for number in range(7)]
    table = {"id": ids, "colour": "?", "page": "https://example.org/1", "photo": [*urls, "", "ftp://me:hushhush@h/1"]}
    pandas.DataFrame(table).to_csv(tmp_path / "urls.csv", index=False)
    result = cli("predict", model, tmp_path / "urls.csv", "--keep", "ID", "--keep", "photo", "--keep", "given=colour")
    rows = csv_rows(result.out)
    assert (result.code, list(rows[0])[:5]) == (0, ["path", "ID", "photo", "given", "colour"])
    assert [row["ID"] for row in rows] == ids
    assert [row["colour"] for row in rows] == ["blue", "", "red", "blue", "", "", ""]
    assert [row["error"][:8] for row in rows] == ["", "HTTP 500", "", "", "HTTP 404", "the row ", "ftp://h/"]
    assert "hushhush" not in result.out + result.err
    assert "Rename yours" in cli("predict", model, tmp_path / "urls.csv", "--keep", "colour").err
    assert "Did you mean 'page'" in cli("predict", model, tmp_path / "urls.csv", "--keep", "pages").err


def test_parquet_keeps_its_types_from_input_to_output(model, photos, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("potstill.runtime.parquet_writing._ROWS_PER_GROUP", range(1, 2))
    broken = [(name, label, b"no image") for name, label, _ in photos[:2]]
    numbers, shares = [2**60 + at for at in range(12)], [1e-9 * at for at in range(12)]
    source = packing.write_parquet(tmp_path / "in.parquet", broken + photos[2:], id=numbers, share=shares)
    arguments = ["predict", model, source, "--keep", "id", "--keep", "share", "--keep", "label", "--scores", "--out"]
    assert cli(*arguments, tmp_path / "out.parquet").code == cli(*arguments, tmp_path / "out.jsonl").code == 0
    frame = polars.read_parquet(tmp_path / "out.parquet")
    assert (frame["id"].to_list(), frame["share"].to_list()) == (numbers, shares)
    assert frame["colour"].to_list() == [None, None, *frame["label"][2:]]
    assert frame["path"][3] == f"{source}/3/003.jpg"
    assert (frame.schema["tags"], frame.schema["colour.red"]) == (polars.List(polars.String), polars.Float32)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(line["id"], line["share"]) for line in lines] == list(zip(numbers, shares, strict=True))
    assert potstill.load(model).predict(frame["path"][3])[0]["colour"] == "blue"
    assert cli(*arguments, tmp_path / "out.parquet", "--resume").code == 2
    assert "writes only to this machine" in cli(*arguments, "s3://bucket/out.parquet").err


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_shards_stream_from_urls_and_leave_nothing_behind(model, photos, web, tmp_path, cli, monkeypatch, suffix):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    packing.write_shards(web.folder, photos, suffix=suffix)
    web.faults[f"shard-001{suffix}"] = ["cut"]
    result = cli("predict", model, f"{web.url}/shard-{{000..002}}{suffix}", "--keep", "label")
    assert [(row["colour"], row["label"]) for row in csv_rows(result.out)] == [(label, label) for _, label, _ in photos]
    assert len(web.requests) == 4
    assert not list(scratch.iterdir())


def test_a_shard_that_is_cut_short_stops_predict_which_can_then_resume(model, photos, tmp_path, cli):
    shard = packing.write_shards(tmp_path / "shards", photos) / "shard-002.tar"
    whole = shard.read_bytes()
    arguments = ["predict", model, tmp_path / "shards", "--threads", 1, "--out", out := tmp_path / "out.csv"]
    # At the start of a file's header, where `tarfile` alone sees nothing wrong, and inside a file.
    for length in (whole.index(b"010.jpg"), 700):
        shard.write_bytes(whole[:length])
        result = cli(*arguments)
        assert (result.code, f"{shard} is damaged or cut short" in result.err) == (2, True)
    shard.write_bytes(whole)
    assert "Keeping 8 rows" in cli(*arguments, "--resume").err
    assert [row["colour"] for row in csv_rows(out.read_text())] == [label for _, label, _ in photos]


def test_frames_give_their_images_paths_and_ids(model, photos, tmp_path):
    predictor, labels = potstill.load(model), [label for _, label, _ in photos]
    packing.write_folder(tmp_path, photos)
    columns = {"id": range(12), "hash": [b"\x01"] * 12, "file": list(packing.class_folders(photos))}
    frames = [pandas.DataFrame(columns).set_index("id"), polars.DataFrame(columns).lazy()]
    for frame in [*frames, polars.DataFrame({"id": range(12), "content": [content for *_, content in photos]})]:
        rows = predictor.predict(frame, keep=["id"], root=tmp_path)
        assert [(row["id"], row["colour"]) for row in rows] == list(enumerate(labels))
    with pytest.raises(potstill.BadInput, match="not clear which of id, hash holds the images"):
        predictor.predict(pandas.DataFrame(columns).drop(columns="file"))


def test_the_server_fetches_nothing_for_a_client(model, photos, web):
    from fastapi.testclient import TestClient

    from potstill.server.app import make_app

    (web.folder / "a.jpg").write_bytes(photos[0][2])
    url = f"{web.url}/a.jpg"
    with TestClient(make_app(potstill.load(model), None, 8)) as client:
        bodies = [{"content": url}, {"json": {"url": url}}, {"data": {"file": url}}, {"files": {"file": (url, url)}}]
        answers = [client.post("/predict", params={"url": url}, **body) for body in bodies]
        assert "blue" in client.post("/predict", content=photos[0][2]).text
    assert not web.requests
    assert not any('"colour":"blue"' in answer.text for answer in answers)
