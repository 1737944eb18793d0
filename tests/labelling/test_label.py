import numpy as np
import pytest
import torch
from PIL import Image

import potstill
from potstill.labelling.judges import Judge
from potstill.labelling.zero_shot import label_scores
from potstill.spec import Head
from tests.support import COLOURS, downloaded, pretrained, read_rows


def test_siglip_labels_from_descriptions_and_keeps_a_corrected_table(tmp_path, cli, page):
    (photos := tmp_path / "photos").mkdir()
    for name in COLOURS:
        Image.new("RGB", (64, 64), name).save(photos / f"{name}.png")
    teachers = f"teachers=[{pretrained('google/siglip-base-patch16-224').name}]"
    command = ["label", photos, "--classes", "red, green,c3", "--describe", "c3=blue", "--out", tmp_path / "out/t.csv"]
    for _ in ("first", "repeated"):
        result = cli(*command, "--set", teachers, "--device", "cpu")
        assert (result.code, "The least certain rows" in result.out) == (0, True)
    rows = read_rows(tmp_path / "out/t.csv")
    assert [row["label"] for row in rows] == ["c3", "green", "red"]
    assert all(Image.open(row["path"]) and row["labelled_by"].startswith("model: siglip") for row in rows)
    page.goto((tmp_path / "out/t-review.html").as_uri())
    page.click(".suspect:has-text('blue.png')")
    page.keyboard.press("2")
    page.keyboard.press("Escape")
    checked, *others = read_rows(downloaded(page, tmp_path / "out"))
    assert checked == rows[0] | {"label": "green", "label_confidence": "", "labelled_by": "person", "review": ""}
    assert others == rows[1:]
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


def test_bad_classes_are_refused_before_any_work(tmp_path):
    for classes in ("kitchen", "a,A", "a|b,c"):
        with pytest.raises(potstill.PotstillError, match="class"):
            potstill.label(tmp_path, classes)
