"""A profile as one page that needs no network."""

from potstill.report import plots
from potstill.report import profile_tables as tables
from potstill.report.measurements import Result
from potstill.report.pages import render
from potstill.report.tables import Table

_GAINS_SHOWN = 8


def profile_page(result: Result) -> str:
    """The page's HTML: what changed, then each model's steps, roofline plot, layers and operators."""
    comparison = result["comparison"]
    changes = []
    if comparison:
        kinds = {"layer": "Layers, per call", "operator": "Operators, per call", "step": "Steps, per image"}
        changes = [tables.changes_table(title, unit, comparison[f"{unit}s"]) for unit, title in kinds.items()]
    return render(
        "profile.html.jinja",
        result=result,
        finding=comparison and tables.call_finding(comparison),
        overview=tables.overview_table(result),
        changes=changes,
        sections={role: _section(result[role]) for role in ("model", "baseline") if result[role]},
    )


def _section(side: Result) -> Result:
    layers = {row["name"]: row for row in side["layers"]}
    gaps = tables.room_to_gain(side)[:_GAINS_SHOWN]
    numbers = {name: str(number) for number, (name, _) in enumerate(gaps, 1)}
    rows = [[f"{numbers[name]}. {name}", f"{ms:.3f}", layers[name]["limited_by"]] for name, ms in gaps]
    plotted = [row for row in side["layers"] if row["flops_per_second"] and row["bytes_per_image"]]
    peaks = {name: peak["flops_per_second"] for name, peak in side["peaks"].items()}
    return {
        "steps": tables.steps_table(side),
        "roofline": plotted and plots.roofline(plotted, peaks, side["memory_bytes_per_second"], numbers),
        "gains": Table("Furthest from the machine's limits", ["layer", "ms to gain", "limit"], rows),
        "layers": tables.layers_table(f"All {len(layers)} layers", side),
        "operators": tables.operators_table(side, title="Operators"),
    }
