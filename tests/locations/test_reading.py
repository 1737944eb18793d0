import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas
import polars
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import potstill
from potstill.artifact import Artifact
from potstill.config import DataSettings
from potstill.config.resolve import likely_recipe
from potstill.data.catalog import folder_photos, split_catalog
from potstill.data.images import read
from potstill.data.stored_frames import stored
from potstill.data.tables import read_table
from potstill.errors import BadInput
from potstill.export.privacy import without_paths
from potstill.locations import as_text, locate
from tests.handmade import UNTIMED, colour, handmade
from tests.locations import packing
from tests.locations.servers import HubHandler, web_server


@pytest.fixture(scope="module")
def photos():
    return packing.some_photos(30)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    artifact = Artifact.open(handmade(tmp_path_factory.mktemp("handmade") / "model", colour(name="label")))
    artifact.manifest.recipe["student"] = {"backbone": "handmade"}
    artifact.save()
    return artifact.folder


def catalog_of(source, store, **options):
    return split_catalog(DataSettings(source=stored(source), **options), store)


def test_each_kind_of_source_gives_the_same_data_and_predictions(photos, model, web, s3, store):
    kinds = packing.every_kind(web.folder, photos, web, s3)
    s3.put(str(kinds["zip"]), "bucket/photos.zip")
    kinds |= {
        "web folder": f"{web.url}/photos",
        "zip in S3": "s3://bucket/photos.zip",
        "shards by range": f"{web.url}/shards/shard-{{000..002}}.tar",
        "shards by pattern": web.folder / "shards/*.tar",
        "compressed tar": packing.write_tar(web.folder / "photos.tar.gz", packing.class_folders(photos, "./")),
        "Polars": polars.DataFrame(photos, ["name", "label", "image"], orient="row"),
    }
    digests = {kind: catalog_of(source, store).digest() for kind, source in kinds.items()}
    assert digests == dict.fromkeys(kinds, digests["folder"])
    predictor = potstill.load(model)
    scores = {kind: sorted(row["label.red"] for row in predictor.predict(source)) for kind, source in kinds.items()}
    assert scores == dict.fromkeys(kinds, pytest.approx(scores["folder"], abs=1e-6))


def test_a_hugging_face_data_set_keeps_its_files_names_and_splits(photos, model, tmp_path, store):
    import datasets

    features = datasets.Features(
        {"image": datasets.Image(), "label": datasets.ClassLabel(names=["red", "green", "blue"])}
    )
    parts = {"train": photos[:18], "validation": photos[18:24], "test": photos[24:]}
    data = datasets.DatasetDict()
    for split, part in parts.items():
        columns = {"image": [{"bytes": content} for *_, content in part], "label": [label for _, label, _ in part]}
        data[split] = datasets.Dataset.from_dict(columns, features)
        data[split].to_parquet(tmp_path / f"hub/data/{split}-00000-of-00001.parquet")
        packing.write_folder(tmp_path / "folders" / split, part)
    (tmp_path / "hub/README.md").write_text("![](banner.png)")
    (tmp_path / "hub/banner.png").write_bytes(photos[0][2])
    assert len({catalog_of(source, store).digest() for source in (data, tmp_path / "hub", tmp_path / "folders")}) == 1
    rows = potstill.load(model).predict(data["test"], keep=["given=label"])
    assert [(row["given"], row["label"]) for row in rows] == [(label, label) for _, label, _ in parts["test"]]
    assert potstill.evaluate(model, data)["images"] == 6


def test_a_data_set_on_the_hub_is_read_and_fetched_once(photos, tmp_path, store, monkeypatch):
    from huggingface_hub import HfFileSystem, constants

    packing.write_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet", photos)
    with web_server(tmp_path / "hub", HubHandler) as hub:
        for name, value in {"ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(constants, name, value)
        # Downloads follow this template, which was made from the default endpoint on import.
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        driver = HfFileSystem(endpoint=hub.url, token=False)
        monkeypatch.setattr("potstill.locations.buckets._driver", lambda *_: driver)
        sources = [f"hf://datasets/owner/name{rest}" for rest in ("", "/data/train-*.parquet", "/data")]
        sources.append("hf://datasets/owner/name/data/train-00000-of-00001.parquet")
        assert {catalog_of(source, store).digest() for source in sources} == {
            catalog_of(tmp_path / "hub", store).digest()
        }
        assert len(hub.sent) == 1
        with pytest.raises(BadInput, match=r"name/absent\.csv does not exist"):
            catalog_of("hf://datasets/owner/name/absent.csv", store)


def test_a_tar_file_for_each_split_is_read_as_split_folders(photos, tmp_path, store):
    (tmp_path / "tars").mkdir()
    (tmp_path / "flat").mkdir()
    for split, part in {"train": photos[:18], "val": photos[18:24], "test": photos[24:]}.items():
        packing.write_folder(tmp_path / "folders" / split, part)
        packing.write_tar(tmp_path / f"tars/{split}.tgz", packing.class_folders(part))
        packing.write_tar(tmp_path / f"flat/{split}.tar", {f"{split}/{name}": content for name, _, content in part})
    catalog = catalog_of(tmp_path / "tars", store)
    assert catalog.digest() == catalog_of(tmp_path / "folders", store).digest()
    assert read(pickle.loads(pickle.dumps(catalog.photos.paths))[0]) == read(catalog.photos.paths[0])
    with pytest.raises(BadInput, match="30 images are in no class folder"):
        catalog_of(tmp_path / "flat", store)
    assert len(folder_photos([tmp_path / "flat"], store, [])) == 30


def test_a_frame_may_hold_pictures_lists_and_gaps(photos, tmp_path):
    pictures = [Image.open(io.BytesIO(photos[0][2])), np.zeros((4, 4, 3), np.uint8), Image.new("CMYK", (4, 4))]
    frame = pandas.DataFrame({"image": pictures, "tags": [np.array(["a", "b"]), [], None], "n": [1, None, 2]})
    table = read_table(stored(frame))
    assert table.columns == {"tags": ["a|b|", "-", ""], "n": ["1", "", "2"]}
    assert read(table.paths[0]) == photos[0][2]
    assert [Image.open(path).mode for path in table.paths] == ["RGB", "RGB", "CMYK"]
    assert stored(frame) == table.source != stored(frame.assign(n=3))


def test_urls_are_fetched_once_and_failures_are_counted(photos, model, web, tmp_path, cli):
    names = list(packing.class_folders(photos))
    packing.write_folder(web.folder, photos)
    rows = [f"{web.url}/{name}?X-Amz-Signature=hushhush,{name.split('/')[0]}" for name in [*names, "red/gone.jpg"]]
    (web.folder / "labels.csv").write_text("\n".join(["url,label", *rows]))
    web.faults[names[0]] = [503] * 99
    source = f"{web.url.replace('//', '//me:hushhush@')}/labels.csv?token=hushhush"
    results = [cli("evaluate", model, source)]
    assert f"1 of 31 images do not exist:\n  {web.url}/red/gone.jpg ({web.url}/labels.csv, line 32)" in results[0].err
    (policy := tmp_path / "policy.yaml").write_text(yaml.safe_dump(UNTIMED))
    gating = ["--policy", policy, "--baseline", model, "--markdown", tmp_path / "gate.md"]
    results += [
        cli("evaluate", model, source, "--skip-missing", "--json", "--report", tmp_path / "page.html"),
        cli("gate", model, "--data", source, "--skip-missing", *gating),
        cli("run", source, "--skip-missing", "--until", "data", "--out", tmp_path / "run"),
    ]
    assert [json.loads(results[1].out)[key] for key in ("images", "unreadable")] == [29, 2]
    assert "29 images judged" in results[2].out + results[2].err
    assert results[3].code == 0
    assert sorted(web.sent) == sorted([*names[1:], "labels.csv"])
    written = [path for path in tmp_path.rglob("*") if path.is_file() and web.folder not in path.parents]
    assert tmp_path / "run/recipe.yaml" in written
    assert not [path for path in written if b"hushhush" in path.read_bytes()]
    assert not [result for result in results if "hushhush" in result.out + result.err]


def test_audit_and_label_read_from_afar(photos, web, backbones, tmp_path, cli):
    twice = [*photos, ("copy.jpg", "red", photos[0][2])]
    packing.write_zip(web.folder / "set.zip", packing.class_folders(twice))
    packing.write_parquet(tmp_path / "set.parquet", photos)
    tiny = ["--set", f"teachers=[{backbones / 'whole-siglip'}]", "--device", "cpu"]
    result = cli("audit", f"{web.url}/set.zip?sig=hushhush", "--out", tmp_path / "audit", *tiny)
    written = [(tmp_path / "audit" / name).read_text() for name in ("suspects.csv", "audit.html")]
    assert (result.code, "red/copy.jpg" in written[0], "data:image/jpeg" in written[1]) == (0, True, True)
    assert "hushhush" not in "".join([result.out, result.err, *written])
    for at, source in enumerate([f"{web.url}/set.zip/blue", tmp_path / "set.parquet"]):
        assert cli("label", source, "--classes", "a,b", "--no-refine", "--out", tmp_path / f"{at}.csv", *tiny).code == 0
        contents = [read(path) for path in read_table(tmp_path / f"{at}.csv").paths]
        assert contents == [content for _, label, content in photos if at or label == "blue"]


def test_a_recipe_keeps_a_signature_for_fetching_and_writes_none():
    url = "https://host/set/labels.csv?sig=hushhush"
    recipe = likely_recipe(likely_recipe(url, "fast", {"device": "cpu"}, {}), None, {"device": "cpu"}, {})
    assert as_text(recipe.data.source) == url
    assert "hushhush" not in recipe.model_dump_json() + repr(recipe)
    assert without_paths(recipe.model_dump(mode="json"))["data"]["source"] == "labels.csv"


def test_a_table_may_lie_in_an_archive_or_point_into_one(photos, tmp_path, store):
    table = "path,label\n" + "".join(f"images/{name},{label}\n" for name, label, _ in photos)
    files = {f"images/{name}": content for name, _, content in photos}
    archive = packing.write_zip(tmp_path / "set.zip", files | {"labels.csv": table, "__MACOSX/._1.jpg": b""})
    (tmp_path / "beside.csv").write_text(table)
    (tmp_path / "into.csv").write_text(table.replace("images/", "set.zip/images/"))
    catalogs = [catalog_of(source, store) for source in (archive, archive / "labels.csv", tmp_path / "into.csv")]
    catalogs.append(catalog_of(tmp_path / "beside.csv", store, root=archive))
    assert {catalog.digest() for catalog in catalogs} == {
        catalog_of(packing.write_folder(tmp_path / "f", photos), store).digest()
    }


def test_damaged_archives_are_named(photos, tmp_path):
    files = packing.class_folders(photos)
    archives = [packing.write_zip(tmp_path / "a.zip", files), packing.write_tar(tmp_path / "a.tar.gz", files)]
    for path in [*archives, packing.write_parquet(tmp_path / "a.parquet", photos)]:
        for content in (path.read_bytes()[:-900], b"<html>Sign in</html>", b""):
            path.write_bytes(content)
            with pytest.raises(BadInput, match=f"{path.name} is damaged or cut short") as failure:
                read_table(locate(path))
            assert len(str(failure.value)) < 400


def test_a_member_over_the_limit_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("potstill.data.images.MAX_FILE_BYTES", 2**20)
    monkeypatch.setattr(zipfile.ZipExtFile, "read", lambda *_: pytest.fail("unpacked"))
    with pytest.raises(BadInput, match="larger than the limit of 1 MB"):
        read(locate(packing.write_zip(tmp_path / "a.zip", {"a.jpg": bytes(2**21)}) / "a.jpg"))


def test_webdataset_label_files_become_columns(tmp_path):
    files = {"n1/a.input.jpg": b"1", "n1/a.cls": b"3\n", "n1/a.json": b'{"tags": ["x", "y"]}', "n1/a.npy": b"\xff"}
    files |= {"n2/b.2020.jpg": b"2", "n2/b.2020.cls": b"4", "n2/b.2021.jpg": b"3"}
    table = read_table(locate(packing.write_tar(tmp_path / "a.tar", files)))
    assert table.columns == {"folder": ["n1", "n2", "n2"], "cls": ["3", "4", ""], "tags": ["x|y|", "", ""]}
    assert table.asides == {"folder", "tags"}


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.text("aü 日#%?&'+", min_size=1, max_size=4), st.binary(min_size=1)), min_size=1, max_size=9)
)
def test_any_names_and_bytes_come_back_from_each_container(tmp_path_factory, samples):
    folder = tmp_path_factory.mktemp("containers")
    photos = [(f"{at}{name}.jpg", f"c{at % 2}", content) for at, (name, content) in enumerate(samples)]
    files = packing.class_folders(photos)
    sources = [packing.write_zip(folder / "a.zip", files), packing.write_tar(folder / "a.tgz", files)]
    sources += [packing.write_shards(folder / "s", photos, 2), packing.write_parquet(folder / "a.parquet", photos)]
    for table in (read_table(locate(source)) for source in sources):
        rows = zip(table.paths, table.columns["label"], strict=True)
        assert sorted((path.name, label, read(locate(Path(str(path))))) for path, label in rows) == sorted(photos)
