"""The HTML report of a run, and of an evaluation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from potstill.artifact import Manifest
from potstill.data.catalog import Catalog
from potstill.predictions import Predictions
from potstill.report import plots
from potstill.report.head_section import head_section
from potstill.report.pages import write_page
from potstill.report.tables import Table, class_remarks, export_name, parity_table, percent, rate, results_table

_RIVAL = "ensemble"


def write_report(
    path: Path, manifest: Manifest, summary: Mapping[str, Any], catalog: Catalog, models: Mapping[str, Predictions]
) -> None:
    rows, shipped = summary["results"], export_name(summary["serving"]["precision"])
    scores = next(row for row in rows if row["name"] == shipped)["heads"]
    sections = [head_section(name, catalog, models, shipped, _RIVAL) for name in scores]
    overview = {f"{name}: accuracy against throughput": plots.frontier(rows, name) for name in scores}
    if trained := [row for row in rows if row["history"] and row["role"] != "refit"]:
        overview["Training"] = plots.training_curves(trained)
    for name, points in summary["learning_curve"].items():
        caption = f"{name}: the untuned teachers' validation error by the labels used"
        overview[caption] = plots.learning_curve(points, scores[name]["metric"])
    price = manifest.recipe["report"]["price_per_hour"]
    tables = [_costs(rows, summary["serving"], price), _contributions(summary), parity_table(manifest.variants)]
    facts = {
        "scores": scores,
        "summary": summary,
        "overview": overview,
        "results": results_table(rows),
        "tables": tables,
    }
    _write(path, manifest, catalog, sections, shipped, rows[0]["split"], summary["serving"], summary["notes"], **facts)


def write_evaluation(
    path: Path, manifest: Manifest, result: Mapping[str, Any], catalog: Catalog, predictions: Predictions
) -> None:
    sections = [head_section(name, catalog, {"model": predictions}, "model", None) for name in result["heads"]]
    notes = [f"{result['left_out_as_seen']:,} images were left out as seen in training or tuning.", *result["notes"]]
    facts = {"scores": result["heads"], "summary": None, "tour": result.get("tour")}
    tables = [parity_table(manifest.variants)]
    _write(path, manifest, catalog, sections, "model", "unseen", result["serving"], notes, tables=tables, **facts)


def _write(
    path: Path,
    manifest: Manifest,
    catalog: Catalog,
    sections: list[Any],
    shipped: str,
    split: str,
    serving: Mapping[str, Any],
    notes: list[str],
    **facts: Any,
) -> None:
    facts |= {"shipped": shipped, "rival": _RIVAL, "split": split, "model_labelled": catalog.model_labelled.any()}
    facts["remarks"] = {name: class_remarks(score) for name, score in facts["scores"].items()}
    write_page(path, "report.html.jinja", manifest=manifest, sections=sections, serving=serving, notes=notes, **facts)


def _costs(results: list[Mapping[str, Any]], serving: Mapping[str, Any], price: float | None) -> Table:
    speeds = {row["name"]: row["images_per_second"] for row in results if row["images_per_second"]}
    speeds["the shipped model, from files"] = serving["files_per_second"]
    hours = {name: 1e6 / 3600 / speed for name, speed in speeds.items()}
    rows = [
        [name, rate(speeds[name]), f"{own:,.2f}", *([f"{price * own:,.3f}"] if price else [])]
        for name, own in hours.items()
    ]
    if price:
        return Table(f"Cost per million images, at {price:g} an hour", ["model", "images/s", "hours", "cost"], rows)
    title = "Cost per million images, in this machine's hours. Set report.price_per_hour to see it in money."
    return Table(title, ["model", "images/s", "hours"], rows)


def _contributions(summary: Mapping[str, Any]) -> Table:
    rows = []
    for row in (row for row in summary["results"] if row["role"] == "teacher"):
        name = row["name"].removeprefix("teacher ")
        for head in row["heads"]:
            gap = summary["lost_without_teacher"].get(name, {}).get(head)
            lost = f"{100 * gap['value']:+.1f} ({percent(gap['low'])} to {percent(gap['high'])})" if gap else ""
            rows.append([head, name, f"{summary['ensemble'][head].get(name, 0):.0%}", lost])
    header = ["head", "teacher", "weight", "points lost without it"]
    return Table("Each teacher's contribution to the ensemble", header, sorted(rows, key=lambda row: row[0]))
