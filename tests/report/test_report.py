from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

import potstill
from potstill.artifact import Artifact
from potstill.predictions import Predictions
from potstill.report.findings import write_report
from potstill.spec import Head
from tests.support import read_rows, write_rows


def check_layout(page):
    assert not page.requests
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_the_first_screen_answers_the_four_questions(trained, page):
    page.goto((trained.out / "report.html").as_uri())
    check_layout(page)
    cards = page.locator(".card").all()
    assert all(card.bounding_box()["y"] + card.bounding_box()["height"] < 720 for card in cards)
    good, fast, lost, parity = (card.inner_text() for card in cards)
    assert f"{100 * trained.summary['results'][-2]['heads']['tags']['value']:.1f}%" in good
    assert f"{trained.summary['serving']['files_per_second']:,.0f}" in fast
    assert f"{0 - 100 * trained.summary['lost_to_ensemble']['tags']['value']:+.1f} points" in lost
    assert "Passed" in parity
    assert Artifact.open(trained.model).id in page.inner_text("h1 + div")


@pytest.mark.parametrize(("classes", "kind"), [(4, "single"), (173, "single"), (173, "multi")])
def test_any_number_of_classes_is_readable_and_names_stay_text(trained, plan, page, tmp_path, classes, kind):
    random, catalog = np.random.default_rng(0), plan.data.catalog
    names = ("<script>alert(1)</script>", "$x^$ 台所", *map(str, range(classes - 3, 0, -1)), "never seen")
    head = Head(name="colour", kind=kind, classes=names, temperature=1.5, threshold=0.05, abstain_below=0.3)
    targets = np.eye(classes, dtype=np.int8)[np.arange(len(catalog)) % (classes - 1)]
    catalog = replace(catalog, heads=(head,), targets={"colour": targets})
    rows = [row | {"heads": {"colour": row["heads"]["colour"]}} for row in trained.summary["results"]]
    scores = {row["name"]: softmax(4 * targets + random.normal(0, 2, targets.shape), axis=1) for row in rows}
    scores["control"] = targets.astype(float)
    models = {name: Predictions(catalog.photos.ids, (head,), {"colour": values}) for name, values in scores.items()}
    summary = trained.summary | {"results": rows, "learning_curve": {}}
    write_report(tmp_path / "report.html", Artifact.open(trained.model).manifest, summary, catalog, models)
    assert (tmp_path / "report.html").stat().st_size < 3e6
    page.goto((tmp_path / "report.html").as_uri())
    check_layout(page)
    assert "Not evaluated, for want of images: never seen." in page.inner_text("body")
    page.locator("select").nth(1).select_option("control")
    cells = [row.split("\t") for row in page.locator(".by-class tbody tr").all_inner_texts()]
    assert [row[0] for row in cells] == list(names[:-1])
    assert {tuple(row[5:8]) for row in cells} == {("100.0",) * 3}
    assert page.locator(".gallery img").count() == 24


def test_evaluate_gives_the_same_for_new_data(trained, table, tmp_path, page):
    result = potstill.evaluate(trained.model, table, report=tmp_path / "new/report.html")
    page.goto((tmp_path / "new/report.html").as_uri())
    check_layout(page)
    assert f"{100 * result['heads']['tags']['metrics']['auroc']:.1f}" in page.inner_text("body")
    assert {"Reliability", "Confusion matrix", "Against the threshold"} == set(
        page.locator("figcaption.title").all_inner_texts()
    )


def test_an_evaluation_names_its_model_and_counts_what_it_left_out(trained, table, tmp_path, cli, page):
    (tmp_path / "broken.jpg").write_text("no image")
    rows = [row | {"path": table.parent / row["path"]} for row in read_rows(table)]
    data = write_rows(tmp_path / "labels.csv", [*rows, rows[0] | {"path": tmp_path / "broken.jpg"}])
    printed = cli("evaluate", trained.model, data, "--report", tmp_path / "report.html").out
    page.goto((tmp_path / "report.html").as_uri())
    images = trained.summary["data"]["images"]
    counts = f"{images['train'] + images['val']} left out as seen, 1 unreadable"
    assert counts in printed
    assert counts in page.inner_text("body")
    assert Artifact.open(trained.model).id in page.inner_text("h1 + div")


def test_a_head_with_a_precision_rule_leads_with_precision_and_coverage_for_every_model(recipe, table, tmp_path, page):
    rows = read_rows(table)
    rows[::8] = [row | {"colour": "red"} for row in rows[::8]]
    overrides = {"heads.colour.precision": 0.99, "export.precisions": ["fp32"], "teachers.vit.mode": "frozen"}
    overrides |= {"data.source": write_rows(tmp_path / "labels.csv", rows), "student.epochs": 0}
    summary = potstill.run(recipe, tmp_path / "run", overrides=overrides)
    results = {row["name"]: row for row in summary["results"]}
    assert {row["heads"]["colour"]["metric"] for row in results.values()} == {"precision"}
    assert max(results[name]["coverage"]["colour"]["value"] for name in ("ensemble", "ONNX fp32")) < 1

    def right(row):
        return row["heads"]["colour"]["value"] * row["coverage"]["colour"]["value"]

    gap = right(results["ensemble"]) - right(results["ONNX fp32"])
    assert summary["lost_to_ensemble"]["colour"]["value"] == pytest.approx(gap)
    page.goto((tmp_path / "run/report.html").as_uri())
    headline = " ".join(page.locator(".card").first.inner_text().split())
    assert f"{100 * results['ONNX fp32']['coverage']['colour']['value']:.1f}% colour: coverage" in headline
