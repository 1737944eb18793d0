"""The HTML report of a run, and of an evaluation."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from potstill.artifact import Manifest
from potstill.data.catalog import Catalog
from potstill.data.holdout import describe_counts
from potstill.predictions import Predictions
from potstill.report import outcome, plots
from potstill.report.head_section import head_section
from potstill.report.pages import write_page
from potstill.report.tables import Table, class_remarks, export_name, parity_table, percent, rate, results_table

_RIVAL = "ensemble"


def write_report(
    path: Path, manifest: Manifest, summary: Mapping[str, Any], catalog: Catalog, models: Mapping[str, Predictions]
) -> None:
    """Write a run's report, from its summary and each model's predictions for the images of `catalog`."""
    rows = summary["results"]
    shipped = export_name(summary["serving"]["precision"])
    shipped_row = next(row for row in rows if row["name"] == shipped)
    scores, search = shipped_row["heads"], summary.get("search")
    price = manifest.recipe["report"]["price_per_hour"]
    _write(
        path,
        catalog,
        scores,
        manifest=manifest,
        model_id=summary["model_id"],
        summary=summary,
        shipped=shipped,
        split=rows[0]["split"],
        serving=summary["serving"],
        coverage=shipped_row["coverage"],
        failures=outcome.failures(manifest.variants, summary),
        reasons=outcome.reasons(summary),
        about_int8=outcome.about_int8(manifest.variants, summary["serving"]["precision"]),
        gains=outcome.distillation_gains(summary),
        candidates=outcome.candidates_table(search) if search else None,
        commands=outcome.other_commands(search) if search else {},
        results=results_table(rows),
        overview=_overview_plots(summary, scores),
        tables=[_costs(rows, summary["serving"], price), _contributions(summary), parity_table(manifest.variants)],
        sections=[head_section(name, catalog, models, shipped, _RIVAL) for name in scores],
        notes=summary["notes"],
    )


def write_evaluation(
    path: Path, manifest: Manifest, result: Mapping[str, Any], catalog: Catalog, predictions: Predictions
) -> None:
    """Write the report for a result of `evaluate`, with the `data`'s name and the setup and speed of `serving`."""
    counts = f"{describe_counts(result)}. Seen images are those used in training or tuning, and others of their groups."
    _write(
        path,
        catalog,
        result["heads"],
        manifest=manifest,
        model_id=result["model_id"],
        summary=None,
        subject=f"{result['model']} on {result['data']}",
        coverage={},
        shipped="model",
        split="unseen",
        serving=result["serving"],
        tour=result.get("tour"),
        tables=[parity_table(manifest.variants)],
        sections=[head_section(name, catalog, {"model": predictions}, "model", None) for name in result["heads"]],
        notes=[counts, *result["notes"]],
    )


def _write(path: Path, catalog: Catalog, scores: Mapping[str, Any], **values: Any) -> None:
    write_page(
        path,
        "report.html.jinja",
        scores=scores,
        remarks={name: class_remarks(score) for name, score in scores.items()},
        model_labelled=catalog.model_labelled.any(),
        rival=_RIVAL,
        date=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        **values,
    )


def _overview_plots(summary: Mapping[str, Any], scores: Mapping[str, Any]) -> dict[str, str]:
    """The addresses of the plots that compare a run's models, by caption."""
    rows = summary["results"]
    overview = {f"{name}: accuracy against throughput": plots.frontier(rows, name) for name in scores}
    if search := summary.get("search"):
        overview["The candidates for the student"] = plots.candidates(search["candidates"])
    if trained := [row for row in rows if row["history"] and row["role"] != "refit"]:
        overview["Training"] = plots.training_curves(trained)
    for name, points in summary["learning_curve"].items():
        caption = f"{name}: the untuned teachers' validation error by the labels used"
        overview[caption] = plots.learning_curve(points, points[0]["metric"])
    return overview


def _costs(results: Sequence[Mapping[str, Any]], serving: Mapping[str, Any], price: float | None) -> Table:
    speeds = {row["name"]: row["images_per_second"] for row in results if row["images_per_second"]}
    speeds["the shipped model, from files"] = serving["files_per_second"]
    rows = []
    for name, speed in speeds.items():
        hours = 1e6 / 3600 / speed
        row = [name, rate(speed), f"{hours:,.2f}"]
        if price:
            row.append(f"{price * hours:,.3f}")
        rows.append(row)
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
