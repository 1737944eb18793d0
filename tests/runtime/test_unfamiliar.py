import csv
import io

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import potstill
from potstill.artifact import Artifact
from potstill.evaluation.calibration import with_rule
from potstill.evaluation.parity import compare
from potstill.models.backbones import Backbone
from potstill.predictions import Predictions
from potstill.runtime.predictor import Predictor
from potstill.server.app import make_app
from potstill.training.embedding import with_embedding
from potstill.training.unfamiliar import fit_unfamiliar, with_unfamiliar
from tests.support import ROOT, photo

WITHOUT = ROOT / "tests/stored/model-v3"
FAMILIAR = [photo(9000 + seed, colour) for seed, colour in enumerate(["red", "red", "green", "blue"])]
STRANGE = np.kron(np.indices((8, 8)).sum(axis=0) % 2 * 255, np.ones((4, 4))).astype(np.uint8)


def clustered(random, count, axes=range(4)):
    """Features around one axis each."""
    around = torch.tensor(axes)[torch.randint(len(axes), (count,), generator=random)]
    return 300 * (torch.eye(24)[around] + 0.15 * torch.randn(count, 24, generator=random))


@pytest.mark.parametrize(("val_photos", "share"), [(200, 0.02), (200, 0.1), (12, 0.02)])
def test_it_flags_the_share_asked_for_of_familiar_features_and_nearly_all_others(val_photos, share):
    random = torch.Generator().manual_seed(0)
    heads = [fit_unfamiliar(clustered(random, 64), clustered(random, val_photos), share) for _ in range(20)]
    own, others = clustered(random, 2000), clustered(random, 200, range(4, 24))
    assert np.mean([(head(own) > 0.5).float().mean() for head in heads]) == pytest.approx(share, abs=0.015)
    assert np.mean([(head(others) > 0.5).float().mean() for head in heads]) > 0.95
    exact = heads[0](own)
    assert (heads[0].half()(own.half()) - exact).abs().max() < 0.01


@pytest.mark.parametrize(("photos", "val_photos", "spread"), [(1, 1, 1), (9, 2, 1), (9, 9, 0)])
def test_it_is_finite_on_next_to_no_data(photos, val_photos, spread):
    features = spread * torch.randn(photos + val_photos, 8, generator=torch.Generator().manual_seed(0))
    assert fit_unfamiliar(features[:photos], features[photos:], 0.02)(features).isfinite().all()


def test_it_needs_no_pass_of_the_student_beyond_the_embeddings(trained, plan, monkeypatch):
    teachers = potstill.train_teachers(plan)
    model = potstill.distill(plan, potstill.build_ensemble(plan, teachers)).distilled[0]
    # With one teacher twice, the store has neither head.
    model = with_embedding(model, [teachers[0].embedder] * 2, plan)
    monkeypatch.setattr(Backbone, "forward", lambda *_: pytest.fail("The backbone ran."))
    assert with_unfamiliar(model, plan).spec.unfamiliar.share == 0.02


@pytest.mark.parametrize(
    ("backend", "precision"),
    [("onnxruntime", "fp32"), ("onnxruntime", "fp16"), ("openvino", "fp32"), ("torch", "fp32")],
)
def test_each_backend_flags_a_strange_image_only(trained, backend, precision):
    if backend == "openvino":
        pytest.importorskip("openvino")
    rows = potstill.load(trained.model, backend=backend, precision=precision, device="cpu").predict(
        [*FAMILIAR, STRANGE, b"no image"]
    )
    assert [row["unfamiliar"] for row in rows] == [False] * 4 + [True, None]
    assert rows[4]["colour"] is not None


def test_a_head_that_withholds_gives_no_label_and_is_scored_as_giving_none(trained, recipe):
    model = potstill.load(trained.model)
    rules = potstill.Recipe.load(recipe, overrides=["heads.colour.withhold_unfamiliar=true"]).heads
    heads = tuple(with_rule(head, rules["colour"], None, None) for head in model.spec.heads)
    spec = type(model.spec).model_validate_json(model.spec.model_copy(update={"heads": heads}).model_dump_json())
    familiar, strange = Predictor(spec, model.runner).predict([FAMILIAR[0], STRANGE])
    assert (familiar["colour"], familiar["tags"]) == ("red", [])
    assert (strange["colour"], strange["tags"], strange["unfamiliar"]) == (None, None, True)
    scores = model.runner.run(np.stack([model.pixels(image) for image in (FAMILIAR[0], STRANGE)]))
    assert Predictions(["a", "b"], heads, scores).matched(heads[0])[1].sum(axis=1).tolist() == [1, 0]


def test_withholding_without_the_flag_is_refused(recipe):
    with pytest.raises(potstill.BadInput, match="withhold_unfamiliar has no effect"):
        potstill.Recipe.load(recipe, overrides=["heads.colour.withhold_unfamiliar=true", "student.unfamiliar_share=0"])


@pytest.mark.parametrize(("before", "fails"), [(0.47, False), (0.4, True)])
def test_parity_fails_on_changed_flags_unless_they_were_near_ties(trained, before, fails):
    artifact = Artifact.open(trained.model)
    scores = artifact.scores("selfcheck.npz")
    heads = tuple(head.model_copy(update={"withhold_unfamiliar": True}) for head in artifact.manifest.spec.heads)
    sides = [Predictions([""] * 32, heads, scores | {"unfamiliar": np.full((32, 1), at)}) for at in (before, 0.51)]
    failures = compare(*sides, None, artifact.parity_limits("int8"), "int8").failures
    assert failures == (["100.0% of the `unfamiliar` flags changed (limit 2.0%)"] if fails else [])
    assert "unfamiliar" in artifact.scores("record.fp16.npz")


@pytest.fixture
def files(tmp_path):
    for number, image in enumerate([*FAMILIAR, Image.fromarray(STRANGE)]):
        image.save(tmp_path / f"{number}.png")
    (tmp_path / "5.png").write_text("no image")
    return sorted(tmp_path.glob("*.png"))


def metrics_after(model, files):
    with TestClient(make_app(potstill.load(model), None, 8)) as client:
        rows = client.post("/predict", files=[("files", path.read_bytes()) for path in files]).json()["predictions"]
        families = text_string_to_metric_families(client.get("/metrics").text)
    return rows, {(at.name, *at.labels.values()): at.value for family in families for at in family.samples}


def test_predict_and_the_server_count_classes_confidences_and_flags(trained, files, cli):
    result = cli("predict", trained.model, *files)
    rows, metrics = metrics_after(trained.model, files)
    assert [row["unfamiliar"] for row in csv.DictReader(io.StringIO(result.out))] == ["false"] * 4 + ["true", ""]
    assert "Unfamiliar: 1 (20.0%), against about 2%" in result.err
    assert (metrics["potstill_unfamiliar_total",], metrics["potstill_images_total", "labelled"]) == (1, 5)
    reds, confidences = sum(row["colour"] == "red" for row in rows), [row["colour_confidence"] for row in rows[:5]]
    assert f"red {reds} ({reds / 5:.1%})" in result.err
    assert metrics["potstill_labels_total", "colour", "red"] == reds >= 2
    assert f"Mean confidence {np.mean(confidences):.3f}" in result.err
    assert metrics["potstill_confidence_sum", "colour"] == pytest.approx(sum(confidences))
    assert metrics["potstill_unanswered_total", "tags"] == sum(row["tags"] == [] for row in rows) > 0


def test_a_model_without_the_output_says_nothing_about_it(files, cli):
    result = cli("predict", WITHOUT, *files)
    rows, metrics = metrics_after(WITHOUT, files)
    assert "Mean confidence" in result.err
    assert "nfamiliar" not in f"{result.out}{result.err}{rows}{metrics}".replace(str(files[0].parent), "")
