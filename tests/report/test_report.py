import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

import potstill
from potstill.artifact import Artifact
from potstill.evaluation.metrics import Outcomes
from potstill.predictions import Predictions
from potstill.report.findings import write_evaluation, write_report
from potstill.report.tables import rate
from potstill.spec import Head
from tests.support import read_rows, write_rows


def check_layout(page):
    assert not page.requests
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def report_of(trained, plan, path, variants=(), **changes):
    """The run's report with other verdicts. Its figures by class come from made-up answers."""
    manifest = Artifact.open(trained.model).manifest
    manifest.variants |= dict(variants)
    summary = trained.summary | {"learning_curve": {}} | changes
    catalog = plan.data.reported
    scores = {name: targets.clip(0.1, 0.9) for name, targets in catalog.targets.items()}
    models = {row["name"]: Predictions(catalog.photos.ids, catalog.heads, scores) for row in summary["results"]}
    write_report(path, manifest, summary, catalog, models)
    return path.as_uri()


@pytest.mark.parametrize("width", [390, 1280])
def test_the_first_screen_says_what_shipped_why_and_what_to_try_next(trained, page, width):
    page.set_viewport_size({"width": width, "height": 660})
    page.goto((trained.out / "report.html").as_uri())
    check_layout(page)
    summary, box = trained.summary, page.locator(".verdict").bounding_box()
    assert box["y"] + box["height"] < 660
    shipped, why, next_step = page.locator(".verdict dd").all_inner_texts()
    assert f"{100 * summary['results'][-2]['heads']['tags']['value']:.1f}% micro-F1 on tags" in shipped
    assert f"{rate(summary['serving']['files_per_second'])} files a second" in shipped
    assert all(f"{100 * score:.1f}%" in why for score in summary["validation"].values())
    assert max(summary["validation"], key=summary["validation"].get) == summary["shipped"]
    assert f"so the {summary['shipped']} ships" in why
    assert next_step == summary["next_step"]
    _, _, lost, parity = page.locator(".card").all_inner_texts()
    assert f"{0 - 100 * summary['lost_to_ensemble']['tags']['value']:+.1f} points" in lost
    assert "Passed" in parity
    assert Artifact.open(trained.model).id in page.inner_text("h1 + div")


def test_a_phone_shows_the_whole_row_of_the_file_that_serves_and_legible_plots(trained, page):
    page.set_viewport_size({"width": 390, "height": 660})
    page.goto((trained.out / "report.html").as_uri())
    cells = page.locator(".marked").first.locator("td").all()
    assert cells[0].inner_text() == "ONNX fp32"
    assert all(box["x"] + box["width"] <= 390 for box in (cell.bounding_box() for cell in cells))
    scales = page.locator(".plot img").evaluate_all(
        "all => all.map(i => i.getBoundingClientRect().width / i.naturalWidth)"
    )
    assert min(scales) > 0.85


def test_the_verdict_names_int8_and_a_failed_parity_check(trained, plan, page, tmp_path):
    fp32 = Artifact.open(trained.model).manifest.variants["fp32"]
    failed = {"val": fp32.parity["val"].model_copy(update={"failures": ["9% of the decisions changed"]})}
    variants = {
        "int8": fp32.model_copy(update={"precision": "int8"}),
        "fp16": fp32.model_copy(update={"precision": "fp16", "parity": failed}),
    }
    results = [*trained.summary["results"], trained.summary["results"][-1] | {"name": "ONNX int8"}]
    serving = trained.summary["serving"] | {"precision": "int8"}
    page.goto(report_of(trained, plan, tmp_path / "report.html", variants, results=results, serving=serving))
    assert "The fp16 file failed parity, and is not used: 9% of the decisions changed." in page.inner_text(".failed")
    assert all(text in page.inner_text(".verdict") for text in ("in INT8", "INT8 passed parity, and is the fastest"))
    assert page.inner_text(".marked td") == "ONNX int8"


def test_unanswered_photos_and_all_mistakes_of_a_dependent_head_are_listed(trained, plan, page, tmp_path):
    catalog = plan.data.catalog.take(np.arange(62))
    place = Head(name="place", kind="single", classes=("in", "out"))
    room = Head(name="room", kind="single", classes=("a", "b"), parent="place", when=("in",), abstain_below=0.7)
    inside = np.arange(62) % 2 == 0
    targets = {"place": np.int8([inside, ~inside]).T, "room": np.where(inside[:, None], [1, 0], -1).astype(np.int8)}
    catalog = replace(catalog, heads=(place, room), targets=targets)
    scores = {"place": targets["place"].clip(0.1, 0.9), "room": np.repeat([[0.9, 0.1]], 62, axis=0)}
    scores["place"][1:43:2] = [0.8, 0.2]
    scores["room"][:12] = [0.6, 0.4]
    predictions = Predictions(catalog.photos.ids, catalog.heads, scores)
    heads = {name: outcomes.details() for name, outcomes in Outcomes.by_head(predictions, catalog).items()}
    result = {"model": "m", "model_id": "id", "data": "new.csv", "heads": heads, "notes": []}
    result |= {"images": 62, "left_out_as_seen": 0, "unreadable": 0, "serving": trained.summary["serving"]}
    write_evaluation(tmp_path / "report.html", Artifact.open(trained.model).manifest, result, catalog, predictions)
    page.goto((tmp_path / "report.html").as_uri())
    titles = page.locator("h3:has(+ .gallery)").all_inner_texts()
    assert [title.rpartition(" (")[2] for title in titles] == ["12 of 21)", "0)", "6)"]
    assert titles[-1].startswith("Photos without an answer")
    page.click("text=List all 21")
    assert len(set(page.locator(".every-photo code").all_inner_texts())) == 21
    assert page.locator(".by-class tbody tr").last.inner_text().split("\t")[:4] == ["a", "31", "100.0", "80.6"]
    assert heads["place"]["metrics"]["auroc"] == 1
    assert heads["place"]["intervals"]["auroc"][0] < 0.98


@pytest.mark.parametrize(("classes", "kind"), [(4, "single"), (100, "single"), (173, "multi")])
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
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 660})
        check_layout(page)
    assert "Not evaluated, for want of images: never seen." in page.inner_text("body")
    page.locator("select").nth(1).select_option("control")
    cells = [row.split("\t") for row in page.locator(".by-class tbody tr").all_inner_texts()]
    assert [row[0] for row in cells] == list(names[:-1])
    assert {tuple(row[5:8]) for row in cells} == {("100.0",) * 3}
    assert page.locator(".gallery img").count() == (36 if (classes, kind) == (100, "single") else 24)
    page.goto("about:blank")
    page.go_back()
    shown = page.inner_text(".by-class tbody")
    page.dispatch_event("select", "change")
    assert page.inner_text(".by-class tbody") == shown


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
    assert re.search(rf"{trained.model} on {data}, \d{{4}}-\d\d-\d\d", page.inner_text("h1 + div"))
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
