"""Tables for evaluate, bench, profile and doctor."""

from collections.abc import Iterator, Mapping
from typing import Any

from potstill.report.tables import Table, class_remarks, metric_name, metric_with_interval, percent, rate, with_interval
from potstill.runtime.runner import RuntimeConfig

_ROWS_SHOWN = 15

Result = Mapping[str, Any]


def evaluation_tables(result: Result) -> Iterator[Table]:
    for name, head in result["heads"].items():
        rows = [[metric_name(metric), metric_with_interval(head, metric)] for metric in head["metrics"]]
        yield Table(
            f"{name}, on {head['images']:,} unseen images ({RuntimeConfig(**result['setup'])})", ["metric", "%"], rows
        )
        rows = [
            [
                label,
                str(own["support"]),
                *(percent(own[key]) for key in ("precision", "recall", "f1")),
                "not evaluated" * (not own["support"]),
            ]
            for label, own in head["classes"].items()
        ]
        title = f"{name}, by class. {class_remarks(head)}".strip()
        yield Table(title, ["class", "images", "precision %", "recall %", "F1 %", ""], rows)
    if tour := result.get("tour"):
        rows = [["the tour", with_interval(tour)], ["room types alone", percent(tour["by_type_alone"])]]
        title = f"Tours of {tour['listings']:,} listings with {tour['photos']:,} photos"
        yield Table(title, ["grouped by", "photos to move, %"], rows)


def bench_tables(result: Result) -> Iterator[Table]:
    def ranged(estimate: Result, form: str) -> str:
        return "{} ({}–{})".format(*(format(estimate[key], form) for key in ("value", "low", "high")))

    priced = result["price_per_hour"] is not None
    header = ["", "p50 ms", "p95 ms", "p99 ms", "images/s", *(["cost per million"] if priced else [])]
    for run in result["runs"]:
        named = [(f"batch {row['batch_size']}", row) for row in run["model_alone"]]
        rows = [
            [
                name,
                *(ranged(latency, ".2f") for latency in row["latency_ms"].values()),
                ranged(row["images_per_second"], ",.0f"),
                *([f"{row['cost_per_million']:.3f}"] if priced else []),
            ]
            for name, row in (*named, ("from files", run["from_files"]))
            if row
        ]
        memory = run["peak_memory"]
        peak = f"{memory['host_mb']:,.0f} MB" + (
            "" if memory["gpu_mb"] is None else f", and {memory['gpu_mb']:,.0f} MB on the GPU"
        )
        yield Table(f"{RuntimeConfig(**run['setup'])}. Peak memory {peak}. With 95% intervals.", header, rows)


def profile_tables(result: Result) -> Iterator[Table]:
    own, other = result["model"], result["baseline"]
    sides = {"model": own} | ({"baseline": other} if other else {})
    facts = {
        "path": lambda side: side["path"],
        "setup": lambda side: str(RuntimeConfig(**side["setup"])),
        "limiting step": lambda side: side["limiting_step"] or "add --images to find it",
        "one call": lambda side: f"{side['ms']:.2f} ms for {side['batch_size']} images",
        "under the profiler": lambda side: (
            f"{side['ms_under_profiler']:.2f} ms, overhead {side['profiler_overhead']:+.0%}"
        ),
        "GFLOPs per image": lambda side: f"{side['flops_per_image'] / 1e9:.3f}",
        "share of peak": lambda side: (
            f"{side['share_of_peak']:.0%} of {side['peak_flops_per_second'] / 1e9:,.0f} GFLOP/s, measured"
        ),
    }
    yield Table("Profile", ["", *sides], [[name, *map(fact, sides.values())] for name, fact in facts.items()])

    def beside(key: str, name_key: str, value_key: str, name: str) -> list[str]:
        """The baseline's figure for the row of the same name."""
        found = (row[value_key] for row in other[key] if row[name_key] == name) if other else None
        return [] if found is None else [next((f"{value:.3f}" for value in found), "")]

    versus = ["baseline ms"] if other else []
    rows = [
        [
            s["step"],
            f"{s['ms_per_image']:.3f}",
            *beside("steps", "step", "ms_per_image", s["step"]),
            rate(s["images_per_second"]),
        ]
        for s in own["steps"]
    ]
    yield Table("Steps, per image", ["step", "ms", *versus, "images/s if alone"], rows)
    for key, title in (("layers", "layer"), ("operators", "operator")):
        work = ["MFLOPs per image", "% of peak"] if key == "layers" else []
        rows = [
            [row["name"], f"{row['ms']:.3f}", *beside(key, "name", "ms", row["name"]), percent(row["share"])]
            + ([f"{row['flops_per_image'] / 1e6:.1f}", percent(row["share_of_peak"])] if work else [])
            for row in own[key][:_ROWS_SHOWN]
        ]
        yield Table(
            f"The slowest {key}: raw times per call, under the profiler", [title, "ms", *versus, "%", *work], rows
        )


def doctor_tables(result: Result) -> Iterator[Table]:
    rows = [
        [row["backend"], row["device"], "works" if row["works"] else f"no: {row['reason']}"]
        for row in result["backends"]
    ]
    yield Table("Backends", ["backend", "device", ""], rows)
    hardware = result["machine"]["hardware"]
    facts = {"CPU": f"{hardware['cores']} cores of {hardware['cpu']}", "GPU": ", ".join(hardware["gpus"]) or "none"}
    facts |= {"store": result["store"]} | result["machine"]["versions"]
    yield Table("This machine", ["", ""], [list(fact) for fact in facts.items()])


def store_tables(result: Result) -> Iterator[Table]:
    rows = [[kind, f"{own['entries']:,}", f"{own['bytes'] / 1e6:,.1f}"] for kind, own in result["kinds"].items()]
    yield Table(f"{result['store']} holds {result['bytes'] / 1e6:,.1f} MB.", ["kind", "entries", "MB"], rows)
