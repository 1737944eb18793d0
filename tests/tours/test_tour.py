import json

import numpy as np
import pytest
from PIL import Image, ImageEnhance

import potstill
from potstill.artifact import Artifact
from potstill.benchmarks.evaluate import holdout_for
from potstill.config import DataSettings
from potstill.data.catalog import split_catalog
from potstill.errors import BadInput
from potstill.spec import Embedding, Head, InputSpec, ModelSpec
from potstill.store import Store
from potstill.tours.grouping import RoomGrouper
from potstill.tours.scoring import tour_error
from tests.support import COLOURS, ROOT, photo, read_rows, write_rows, write_table

HEAD = Head(name="room", kind="single", classes=("bedroom", "living_room", "other", "street"))
SPEC = ModelSpec(
    input=InputSpec(size=8, mean=(0, 0, 0), std=(1, 1, 1)),
    heads=(HEAD,),
    embedding=Embedding(width=2, close_from=0.8),
)


def rooms(photos, **options):
    """Each photo is its class, its confidence, and the angle of its embedding in degrees."""
    kinds, confidences, angles = np.array(photos).T
    scores, turned = (
        np.where(np.eye(4)[kinds.astype(int)], confidences[:, None], (1 - confidences[:, None]) / 3),
        np.radians(angles),
    )
    numbers, names = RoomGrouper.of(SPEC, **options).rooms(scores, np.stack([np.cos(turned), np.sin(turned)], axis=1))
    return [names[number][0] if number >= 0 else "Unassigned" for number in numbers]


def test_photos_are_grouped_within_their_type():
    photos = [(0, 0.9, 90), (0, 0.9, 0), (0, 0.9, 30), (1, 0.9, 140), (2, 0.9, 190), (3, 0.9, 240), (0, 0.4, 300)]
    assert rooms(photos) == ["Bedroom 2", "Bedroom 1", "Bedroom 1", "Living room", "Other", "Street", "Unassigned"]
    assert rooms(photos, other=["Street"], counts={"bedroom": 1})[:6] == ["Bedroom"] * 3 + [
        "Living room",
        "Other",
        "Other",
    ]
    assert rooms(photos, counts={"bedroom": 5, "living_room": 0})[:4] == [
        "Bedroom 1",
        "Bedroom 2",
        "Bedroom 3",
        "Unassigned",
    ]
    assert rooms([(0, 0.99, 0), (0, 0.99, 5), (1, 0.6, 10)]) == ["Bedroom"] * 3
    assert rooms([(0, 0.99, 0), (0, 0.99, 5), (1, 0.8, 10)]) == ["Bedroom", "Bedroom", "Living room"]
    with pytest.raises(BadInput, match="Did you mean 'bedroom'"):
        rooms(photos, counts={"bedrooms": 2})


def test_a_photos_confidence_is_that_of_the_type_shown():
    columns = [f"{SPEC.heads[0].name}.{name}" for name in SPEC.heads[0].classes]
    photos = [([0.01, 0.99, 0, 0], [1, 0]), ([0.66, 0.22, 0.06, 0.06], [1, 0]), ([0.3, 0.3, 0.2, 0.2], [-1, 0])]
    grouper = RoomGrouper.of(SPEC)
    rows = [
        {"path": "a.jpg", "error": None, grouper.output: embedding, **dict(zip(columns, scores, strict=True))}
        for scores, embedding in photos
    ]
    shown = [(photo["room"], photo["confidence"]) for photo in grouper.tour(rows)["photos"]]
    assert shown == [("Living room", 0.99), ("Living room", 0.22), ("Unassigned", None)]


def write_listings(folder, listings, first=0):
    """Each has two rooms of each colour, with tints of their own. A room's views differ more than that in exposure."""
    folder.mkdir()
    rows = []
    for listing, room, view in np.ndindex(listings, 6, 3):
        colour, name = list(COLOURS)[room % 3], f"{listing}-{room}-{view}.jpg"
        picture = photo(first + 6 * listing + room, colour).crop((2 * view, view, 92 + 2 * view, 70 + view))
        tint = np.random.default_rng([first, listing, room]).integers(-25, 25, 3)
        picture = Image.fromarray((np.asarray(picture) + tint).clip(0, 255).astype(np.uint8))
        ImageEnhance.Brightness(picture).enhance(0.8 + 0.15 * view).save(folder / name, quality=92)
        rows.append({"path": name, "listing": listing, "colour": colour, "room_id": room})
    return write_rows(folder / "labels.csv", rows)


@pytest.fixture(scope="module")
def with_ids(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rooms")
    data = {"source": write_listings(folder / "known", 30), "labels": [], "rooms": "room_id"}
    overrides = {"data": data, "teachers.vit.mode": "frozen", "student": {"epochs": 1, "control_rates": []}}
    potstill.run(recipe, folder / "run", overrides=overrides)
    return folder / "run/model", write_listings(folder / "new", 6, first=7000)


def test_a_model_that_learned_from_room_ids_halves_the_error_of_types_alone(with_ids):
    model, listings = with_ids
    tour = potstill.evaluate(model, listings)["tour"]
    spec = potstill.load(model, backend="torch", device="cpu").spec
    assert (list(spec.embeddings), spec.same_room.learned_from) == (["embedding", "same_room"], "room ids")
    assert (tour["listings"], tour["photos"], tour["by_type_alone"]) == (6, 108, 0.5)
    assert tour["low"] <= tour["value"] < 0.25
    catalog = holdout_for(Artifact.open(model), None, listings, {}).judged
    without_room_head = spec.model_copy(update={"same_room": None})
    assert tour_error(without_room_head, potstill.load(model).score(catalog.photos), catalog)["value"] > tour["high"]


def test_the_command_evaluate_prints_the_tour_error(with_ids, cli):
    assert "listings with 108 photos" in cli("evaluate", *with_ids).out


def test_the_gate_holds_the_tour_error(with_ids, tmp_path):
    model, listings = with_ids
    rows = read_rows(listings)
    shuffled = write_rows(tmp_path / "shuffled.csv", [row | {"room_id": at % 5} for at, row in enumerate(rows)])
    without = write_rows(tmp_path / "without.csv", rows, ["path", "colour"])
    verdicts = [
        potstill.gate(model, data, policy={"tour": {"max_error": 0.25}})["verdict"]
        for data in (listings, shuffled, without)
    ]
    assert verdicts == ["pass", "fail", "undecided"]


def test_a_table_of_listings_gives_json_csv_and_a_page(with_ids, tmp_path, cli, page):
    model, listings = with_ids
    (tmp_path / "broken.jpg").write_text("no image")
    rows = [*read_rows(listings), {"path": tmp_path / "broken.jpg", "listing": "<script>alert(1)</script>"}]
    table = write_rows(tmp_path / "listings.csv", rows, ["path", "listing"])
    outputs = [part for suffix in ("json", "csv", "html") for part in ("--out", tmp_path / f"tour.{suffix}")]
    assert cli("tour", model, table, "--count", "red=2", *outputs).code == 0
    first, *_, last = tours = json.loads((tmp_path / "tour.json").read_text())["listings"]
    assert {"Red 1", "Red 2"} <= {room["name"] for room in first["rooms"]}
    assert last["rooms"] == [{"name": "Unassigned", "type": None, "photos": [str(tmp_path / "broken.jpg")]}]
    written = read_rows(tmp_path / "tour.csv")
    assert [(row["path"], row["room"]) for row in written] == [
        (p["path"], p["room"]) for tour in tours for p in tour["photos"]
    ]
    page.goto((tmp_path / "tour.html").as_uri())
    assert (page.locator("figure img").count(), page.locator("h2").last.inner_text()) == (108, last["listing"])
    assert not page.requests
    assert cli("tour", model, table, "--out", table).code == 2


def test_the_default_model_tours_a_folder_and_an_older_one_says_why_it_cannot(trained, with_ids, cli):
    (listing,) = json.loads(cli("tour", trained.model, with_ids[1].parent).out)["listings"]
    assert sum(len(room["photos"]) for room in listing["rooms"]) == 108
    result = cli("tour", ROOT / "tests/stored/model-v1", with_ids[1].parent)
    assert (result.code, "no embedding" in result.err) == (2, True)


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_model_keeps_its_tours_on_each_backend(with_ids, version):
    model = ROOT / f"tests/stored/model-v{version}"
    onnx, torch = (potstill.tour(model, with_ids[1], backend=name, device="cpu") for name in ("onnxruntime", "torch"))
    assert [tour["rooms"] for tour in onnx["listings"]] == [tour["rooms"] for tour in torch["listings"]]
    assert {room["type"] for room in onnx["listings"][0]["rooms"]} >= set(COLOURS)


def test_a_model_with_room_ids_and_no_embedding_is_evaluated(recipe, with_ids, tmp_path):
    overrides = {"student.embedding": False, "export.precisions": "fp32"}
    potstill.run(with_ids[0].parent / "recipe.yaml", tmp_path, overrides=overrides)
    result = potstill.evaluate(tmp_path, with_ids[1])
    assert (result["images"], result["tour"]) == (108, None)
    assert potstill.gate(tmp_path, with_ids[1], policy={"tour": {"max_error": 0.5}})["verdict"] == "undecided"


def test_the_same_room_odds_are_calibrated_among_photos_of_one_room_type(with_ids, tmp_path, monkeypatch):
    from sklearn.linear_model import LogisticRegression

    fit, pairs = LogisticRegression.fit, []
    monkeypatch.setattr(LogisticRegression, "fit", lambda self, x, y: pairs.append(len(x)) or fit(self, x, y))
    rows = read_rows(with_ids[1].parents[1] / "known/labels.csv")
    rows = [row | {"room": row["colour"], "half": int(row["listing"]) % 2} for row in rows]
    table = write_rows(tmp_path / "rooms.csv", rows, ["path", "listing", "half", "room", "room_id"])
    data = {"source": table, "labels": ["half", "room"]}
    plan = potstill.prepare(with_ids[0].parent / "recipe.yaml", overrides={"data": data, "student.heads": []})
    potstill.distill(plan, potstill.build_ensemble(plan, potstill.train_teachers(plan)))
    # A listing has 153 pairs, of which 45 are of one room type.
    assert pairs[-1] < 55 * len(set(plan.data.val.listings))


def test_too_few_known_rooms_give_a_note_and_no_room_head(recipe, table, tmp_path):
    paths = [row["path"] for row in read_rows(table)]
    plan = potstill.prepare(recipe, pairs=write_table(tmp_path / "pairs.csv", [["a", "b", "same"], [*paths[:2], 1]]))
    model = potstill.distill(plan, potstill.build_ensemble(plan, potstill.train_teachers(plan))).model
    assert list(model.spec.embeddings) == ["embedding"]
    assert "A same-room head needs 10 training" in plan.data.catalog.notes[-1]


def test_pairs_tie_photos_into_rooms_and_into_one_split(table, tmp_path):
    paths = [row["path"] for row in read_rows(table)]
    pairs = [["a", "b", "Same"], *([paths[at], paths[at + 1], "yes"] for at in range(20)), [paths[0], paths[30], 0]]
    settings = DataSettings(source=table, labels=["colour"], pairs=write_table(tmp_path / "pairs.csv", pairs))
    catalog = split_catalog(settings, Store())
    rows = [catalog.photos.paths.index(table.parent / path) for path in paths[:32]]
    assert len(set(catalog.rooms[rows[:21]])) == len(set(catalog.splits[rows[:21]])) == 1
    assert catalog.rooms[rows[0]] != catalog.rooms[rows[30]] >= 0 > catalog.rooms[rows[31]]
    write_table(tmp_path / "pairs.csv", [*pairs, [paths[0], paths[9], 0]])
    with pytest.raises(BadInput, match="line 23: other rows say"):
        split_catalog(settings, Store())


def test_rooms_without_listings_still_fill_every_split(with_ids, tmp_path):
    rows = [row | {"room_id": at // 3} for at, row in enumerate(read_rows(with_ids[1].parents[1] / "known/labels.csv"))]
    table = write_rows(tmp_path / "rooms.csv", rows, ["path", "colour", "room_id"])
    splits = split_catalog(DataSettings(source=table, rooms="room_id"), Store()).splits
    assert np.bincount(splits) / len(splits) == pytest.approx([0.7, 0.15, 0.15], abs=0.08)
