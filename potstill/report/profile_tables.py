"""A profile as tables and sentences, which the terminal and the page both show."""

from collections.abc import Iterator, Sequence

from potstill.report.measurements import Result, with_range
from potstill.report.tables import Table, percent, rate
from potstill.runtime.runner import RuntimeConfig

_ROWS_SHOWN = 15


def profile_tables(result: Result) -> Iterator[Table]:
    """An overview, what changed against any baseline, and the steps, slowest layers and slowest operators."""
    yield overview_table(result)
    if comparison := result["comparison"]:
        yield changes_table(f"{call_finding(comparison)} Layers", "layer", comparison["layers"], _ROWS_SHOWN)
        yield changes_table("Operators", "operator", comparison["operators"], _ROWS_SHOWN)
        yield changes_table("Steps, per image", "step", comparison["steps"])
    yield steps_table(result["model"])
    yield layers_table("The slowest layers", result["model"], _ROWS_SHOWN)
    if comparison and any(row["verdict"] == "removed" for row in comparison["layers"]):
        yield layers_table("The baseline's slowest layers", result["baseline"], _ROWS_SHOWN)
    yield operators_table(result["model"], _ROWS_SHOWN)


def call_finding(comparison: Result) -> str:
    """How one call compares with the baseline's, in a sentence."""
    call = comparison["call"]
    ratio = _ratio(call)
    if call["verdict"] not in ("slower", "faster"):
        return f"A call takes {ratio} times as long as the baseline's, which is noise."
    times = f"{call['ms']:.2f} ms against {call['baseline_ms']:.2f}"
    return f"The model is {call['verdict']}: a call takes {ratio} times as long as the baseline's, {times}."


def overview_table(result: Result) -> Table:
    """The main facts of the model and of any baseline."""
    sides = {role: _facts(result[role]) for role in ("model", "baseline") if result[role]}
    rows = [[name, *(facts[name] for facts in sides.values())] for name in sides["model"]]
    return Table("Overview", ["", *sides], rows)


def changes_table(title: str, unit: str, changes: Sequence[Result], most: int | None = None) -> Table:
    """The largest changes first, and then the noise."""
    changed = sum(row["verdict"] not in ("noise", "negligible") for row in changes)
    title += f": {changed or 'none'} of {len(changes)} changed, with 95% intervals"
    if most and len(changes) > most:
        title += f"; the first {most} are shown"
    rows = [
        [
            row["name"],
            row["verdict"],
            with_range(row["difference_ms"], "+.3f", " to "),
            _ratio(row),
            *("" if row[side] is None else f"{row[side]:.3f}" for side in ("ms", "baseline_ms")),
        ]
        for row in changes[:most]
    ]
    return Table(title, [unit, "change", "difference ms", "ratio", "ms", "baseline ms"], rows)


def steps_table(side: Result, title: str = "Steps, per image") -> Table:
    """Each step's time, and the throughput that it would reach alone."""
    rows = [[step["step"], f"{step['ms_per_image']:.3f}", rate(step["images_per_second"])] for step in side["steps"]]
    return Table(title, ["step", "ms", "images/s if alone"], rows)


def layers_table(title: str, side: Result, most: int | None = None) -> Table:
    """The slowest layers, with their work and their distance from the machine's limits."""
    layers = side["layers"][:most]
    title += ": raw times per call, under the profiler"
    if any(row["share_of_peak"] is None for row in layers):
        title += ". The share of the peak is empty where the runtime needs fewer operations than were counted"
    columns = {
        "layer": [row["name"] for row in layers],
        "ms": [f"{row['ms']:.3f}" for row in layers],
        "% of time": [percent(row["share"]) for row in layers],
        "% of peak": [percent(row["share_of_peak"]) if row["precision"] else "" for row in layers],
        "precision": [row["precision"] or "" for row in layers],
        "MFLOPs per image": [f"{row['flops_per_image'] / 1e6:,.1f}" for row in layers],
        "kB per image": [f"{row['bytes_per_image'] / 1e3:,.0f}" for row in layers],
        "limited by": [row["limited_by"] for row in layers],
        "ms at that limit": [f"{row['roofline_ms']:.3f}" for row in layers],
    }
    return Table.of_columns(title, columns)


def operators_table(side: Result, most: int | None = None, title: str = "The slowest operators") -> Table:
    """The slowest kinds of operator."""
    rows = [[row["name"], f"{row['ms']:.3f}", percent(row["share"])] for row in side["operators"][:most]]
    return Table(f"{title}: raw times per call, under the profiler", ["operator", "ms", "% of time"], rows)


def room_to_gain(side: Result) -> list[tuple[str, float]]:
    """The layers that are slower than the machine's limits allow, each with the milliseconds between, most first."""
    gaps = [(row["name"], row["ms"] - row["roofline_ms"]) for row in side["layers"] if row["ms"] > row["roofline_ms"]]
    return sorted(gaps, key=lambda gap: -gap[1])


def _ratio(change: Result) -> str:
    ratio = change["ratio"]
    return with_range(ratio, ".3f" if ratio and ratio["value"] < 0.1 else ".2f")


def _facts(side: Result) -> dict[str, str]:
    gaps = room_to_gain(side)
    left = f"at most {sum(ms for _, ms in gaps):.2f} ms of the layers' {sum(row['ms'] for row in side['layers']):.2f}"
    return {
        "path": side["path"],
        "setup": str(RuntimeConfig(**side["setup"])),
        "limiting step": side["limiting_step"] or "add --images to find it",
        "one call": f"{side['ms']:.2f} ms for {side['batch_size']} images",
        "under the profiler": f"{side['ms_under_profiler']:.2f} ms, overhead {side['profiler_overhead']:+.0%}",
        "work per image": f"{side['flops_per_image'] / 1e9:.3f} GFLOPs, {side['bytes_per_image'] / 1e6:,.1f} MB",
        "measured peak": ", ".join(_peak(name, peak) for name, peak in side["peaks"].items()),
        "measured bandwidth": f"{side['memory_bytes_per_second'] / 1e9:,.1f} GB/s",
        "share of peak": "unknown" if side["share_of_peak"] is None else f"{side['share_of_peak']:.0%}",
        "left to gain": f"{left}; most in {gaps[0][0]}" if gaps else "nothing",
    }


def _peak(precision: str, peak: Result) -> str:
    text = f"{peak['flops_per_second'] / 1e9:,.0f} GFLOP/s in {precision}"
    return f"{text} (reached by {peak['layer']})" if peak["layer"] else text
