import json

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from torch import nn
from torch.nn import functional

import potstill
from potstill.artifact import Artifact
from potstill.benchmarks.gate.outputs import embedding_checks
from potstill.errors import BadInput
from potstill.evaluation.parity import compare
from potstill.predictions import Predictions
from potstill.server.app import make_app
from potstill.spec import Embedding, SameRoom
from potstill.training.embedding import fit_embedding, with_embedding
from tests.support import ROOT, photo, read_rows, write_photos

WITHOUT = ROOT / "tests/stored/model-v1"


def shared_neighbours(one, other, count=5):
    nearest = [(unit @ unit.T).topk(count + 1).indices[:, 1:] for unit in map(functional.normalize, (one, other))]
    return (nearest[0][:, :, None] == nearest[1][:, None]).any(dim=2).float().mean()


def test_it_follows_what_the_teachers_see_and_ignores_what_only_the_student_does():
    random = torch.Generator().manual_seed(0)
    seen = torch.randn(500, 6, generator=random)
    mixing = torch.linalg.qr(torch.randn(40, 40, generator=random)).Q
    features = 5 + torch.cat([seen, 2 * torch.randn(500, 34, generator=random)], dim=1) @ mixing
    targets = functional.normalize(seen)
    head = fit_embedding(features[:350], targets[:300], features[350:400], targets[350:400])
    assert shared_neighbours(features[400:] - 5, targets[400:]) < 0.2
    assert shared_neighbours(head(features[400:]), targets[400:]) > 0.7


def test_it_keeps_the_students_similarity_where_few_photos_are_labelled():
    features = torch.randn(300, 30, generator=torch.Generator().manual_seed(0))
    targets = functional.normalize(features)
    head = fit_embedding(features[:200], targets[:5], features[200:220], targets[200:220])
    assert shared_neighbours(head(features[220:]), targets[220:]) > 0.6


@pytest.mark.parametrize(("photos", "val_photos", "spread"), [(2, 1, 1), (9, 2, 1), (9, 9, 0)])
def test_it_is_finite_on_next_to_no_data(photos, val_photos, spread):
    features = 1 + spread * torch.randn(photos + val_photos, 8, generator=torch.Generator().manual_seed(0))
    head = fit_embedding(features[:photos], features[:photos, :3], features[photos:], features[photos:, :3])
    assert head(features).isfinite().all()


def test_a_multi_label_model_gets_one_and_no_teacher_sees_unlabelled_photos(recipe, tmp_path, monkeypatch):
    write_photos(tmp_path, 12, first=5000)
    student = {"epochs": 1, "control_rates": [], "heads": ["tags"], "embedding": False, "unfamiliar_share": 0}
    plan = potstill.prepare(recipe, unlabelled=[tmp_path / "images"], overrides={"student": student})
    teachers = potstill.train_teachers(plan)
    model = potstill.distill(plan, potstill.build_ensemble(plan, teachers)).model
    embedder, asked = teachers[0].embedder, []
    features = type(embedder).features

    def recording(self, photos, *arguments):
        asked.extend(photos.ids if self is embedder else ())
        return features(self, photos, *arguments)

    monkeypatch.setattr(type(embedder), "features", recording)
    scores = with_embedding(model, [embedder], plan).predict(plan.data.test.photos, plan.context).scores
    assert (list(model.spec.outputs), list(scores)) == (["tags"], ["tags", "embedding"])
    assert np.linalg.norm(scores["embedding"], axis=1) == pytest.approx(1, abs=1e-5)
    assert asked
    assert set(asked).isdisjoint(plan.data.unlabelled.ids)


def test_a_custom_students_embedding_passes_parity(recipe, tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 5, 4), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.Flatten())
    student = potstill.Network(net, size=32, epochs=1, control_rates=[], heads=["tags"])
    summary = potstill.run(recipe, tmp_path, student=student, overrides={"export.precisions": ["fp16", "int8"]})
    assert {name for name, variant in summary["variants"].items() if variant["passed"]} >= {"fp32", "fp16", "int8"}
    assert list(potstill.load(tmp_path, precision="int8").spec.outputs) == ["tags", "embedding", "unfamiliar"]


def test_half_of_the_pairs_of_one_class_are_close(trained, plan):
    model, val = potstill.load(trained.model), plan.student_val
    embeddings, is_of_class = model.score(val.photos).scores["embedding"], (val.targets["colour"] == 1).astype(int)
    pairs = (is_of_class @ is_of_class.T > 0) & (val.groups[:, None] != val.groups)
    is_close = (embeddings @ embeddings.T)[pairs] >= model.spec.embedding.close_from
    assert is_close.mean() == pytest.approx(0.5, abs=0.02)
    assert model.spec.same_room is None


def test_python_the_command_line_and_the_server_give_the_same(trained, tmp_path, cli):
    paths = [tmp_path / "photo.jpg", tmp_path / "broken.jpg"]
    photo(9000).save(paths[0])
    paths[1].write_text("no image")
    model = potstill.load(trained.model)
    row, broken = model.predict(paths, embeddings=True)
    assert (row["embedding"].shape, broken["embedding"]) == ((model.spec.embedding.width,), None)
    assert "embedding" not in model.predict(paths)[0]

    for name in ("rows.csv", "rows.jsonl"):
        for given, options in ((paths[:1], []), (paths, ["--resume"])):
            assert cli("predict", trained.model, *given, "--embeddings", "--out", tmp_path / name, *options).code == 0
    in_csv = [json.loads(row["embedding"] or "null") for row in read_rows(tmp_path / "rows.csv")]
    in_lines = [json.loads(line)["embedding"] for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    files = [("files", path.read_bytes()) for path in paths]
    with TestClient(make_app(model, None, 8)) as client:
        reply = client.post("/predict?embeddings=true", files=files)
        served = [row["embedding"] for row in reply.json()["predictions"]]
        assert "embedding" not in client.post("/predict", files=files).text
    for numbers, nothing in (in_csv, in_lines, served):
        assert (numbers, nothing) == (pytest.approx(row["embedding"], abs=1e-4), None)


def test_a_model_without_one_says_how_to_get_it(table, cli):
    model, path = potstill.load(WITHOUT), read_rows(table)[0]["path"]
    with pytest.raises(BadInput, match=r"student\.embedding=true"):
        model.predict(path, embeddings=True)
    result = cli("predict", WITHOUT, path, "--embeddings")
    assert (result.code, result.out) == (2, "")
    with TestClient(make_app(model, None, 8)) as client:
        reply = client.post("/predict?embeddings=true", content=b"unread")
    assert (reply.status_code, "no embedding" in reply.text) == (400, True)


def test_parity_covers_it(trained):
    artifact = Artifact.open(trained.model)
    scores, heads = artifact.arrays("selfcheck.npz", "pixels")[1], artifact.manifest.spec.heads
    assert np.linalg.norm(scores["embedding"], axis=1) == pytest.approx(1, abs=1e-5)
    shifted = scores | {"embedding": np.roll(scores["embedding"], 1, axis=0)}
    sides = [Predictions([""] * 32, heads, outputs) for outputs in (scores, shifted)]
    assert compare(*sides, None, artifact.parity_limits("fp16"), "fp16").failures


GENERAL = {"embedding": Embedding(width=2, close_from=0.5)}
CORNERS = {"same_room": SameRoom(width=2, slope=1, offset=0, learned_from="teachers")}
ROOM_IDS = {"same_room": SameRoom(width=2, slope=1, offset=0, learned_from="room ids")}


@pytest.mark.parametrize(
    ("baseline", "candidate", "lost"),
    [
        (CORNERS, GENERAL, []),
        (CORNERS, {}, ["same_room"]),
        (ROOM_IDS, GENERAL, ["same_room"]),
        (ROOM_IDS, GENERAL | ROOM_IDS, []),
        (GENERAL, CORNERS, ["embedding"]),
        ({}, {}, []),
    ],
)
def test_the_gate_lets_it_replace_only_a_room_head_that_knew_no_rooms(baseline, candidate, lost):
    spec = Artifact.open(WITHOUT).manifest.spec
    checks = embedding_checks(spec.model_copy(update=candidate), spec.model_copy(update=baseline))
    assert [(check.name, check.status) for check in checks] == [(f"{name}: embedding kept", "fail") for name in lost]


def test_a_stored_recipes_same_room_decides_unless_it_is_overridden():
    stored = Artifact.open(ROOT / "tests/stored/model-v3").manifest.recipe
    stored["student"]["same_room"] = False
    assert not potstill.Recipe.load(stored).student.embedding
    assert potstill.Recipe.load(stored, overrides=["student.embedding=true"]).student.embedding
