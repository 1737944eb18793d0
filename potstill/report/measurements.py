"""The tables that show the results of evaluate, bench, profile, doctor and store in a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from potstill.report.tables import Table, class_remarks, metric_name, metric_with_interval, percent, rate
from potstill.runtime.runner import RuntimeConfig

_ROWS_SHOWN = 15

Result = Mapping[str, Any]


def evaluation_tables(result: Result) -> Iterator[Table]:
    """For each head, its metrics and the scores of each class."""
    left_out = f"{result['left_out_as_seen']:,} left out as seen, {result['unreadable']:,} unreadable"
    setup = RuntimeConfig(**result["setup"])
    for name, head in result["heads"].items():
        rows = [[metric_name(metric), metric_with_interval(head, metric)] for metric in head["metrics"]]
        yield Table(f"{name}, on {head['images']:,} unseen images; {left_out} ({setup})", ["metric", "%"], rows)
        rows = [
            [
                label,
                str(scores["support"]),
                *(percent(scores[key]) for key in ("precision", "recall", "f1")),
                "" if scores["support"] else "not evaluated",
            ]
            for label, scores in head["classes"].items()
        ]
        title = f"{name}, by class. {class_remarks(head)}".strip()
        yield Table(title, ["class", "images", "precision %", "recall %", "F1 %", ""], rows)


def bench_tables(result: Result) -> Iterator[Table]:
    """For each setup that was timed, its latency and throughput at each batch size, and from files."""
    priced = result["price_per_hour"] is not None
    header = ["", "calls", "p50 ms", "p95 ms", "p99 ms", "images/s"]
    if priced:
        header.append("cost per million")
    for run in result["runs"]:
        rows = [_timing_row(f"batch {timing['batch_size']}", timing, priced) for timing in run["model_alone"]]
        if run["from_files"]:
            rows.append(_timing_row("from files", run["from_files"], priced))
        memory = run["peak_memory"]
        peak = f"{memory['host_mb']:,.0f} MB"
        if memory["gpu_mb"] is not None:
            peak += f", and {memory['gpu_mb']:,.0f} MB on the GPU"
        title = f"{RuntimeConfig(**run['setup'])}. Peak memory {peak}. With 95% intervals."
        if any("" in row for row in rows):
            title += " An empty percentile needs more calls: raise --seconds."
        yield Table(title, header, rows)


def _timing_row(name: str, timing: Result, priced: bool) -> list[str]:
    def with_range(estimate: Result, form: str) -> str:
        return f"{estimate['value']:{form}} ({estimate['low']:{form}}–{estimate['high']:{form}})"

    latencies = [with_range(latency, ".2f") if latency else "" for latency in timing["latency_ms"].values()]
    row = [name, f"{timing['calls']:,}", *latencies, with_range(timing["images_per_second"], ",.0f")]
    if priced:
        row.append(f"{timing['cost_per_million']:.3f}")
    return row


def profile_tables(result: Result) -> Iterator[Table]:
    """An overview of a profile, then its steps, slowest layers and slowest operators, each beside any baseline's."""
    model, baseline = result["model"], result["baseline"]
    sides = {"model": _profile_facts(model)}
    if baseline:
        sides["baseline"] = _profile_facts(baseline)
    rows = [[name, *(facts[name] for facts in sides.values())] for name in sides["model"]]
    yield Table("Profile", ["", *sides], rows)
    yield _steps_table(model, baseline)
    yield _slowest_table("layer", model, baseline)
    yield _slowest_table("operator", model, baseline)


def _profile_facts(side: Result) -> dict[str, str]:
    peak_gflops = side["peak_flops_per_second"] / 1e9
    return {
        "path": side["path"],
        "setup": str(RuntimeConfig(**side["setup"])),
        "limiting step": side["limiting_step"] or "add --images to find it",
        "one call": f"{side['ms']:.2f} ms for {side['batch_size']} images",
        "under the profiler": f"{side['ms_under_profiler']:.2f} ms, overhead {side['profiler_overhead']:+.0%}",
        "GFLOPs per image": f"{side['flops_per_image'] / 1e9:.3f}",
        "share of peak": f"{side['share_of_peak']:.0%} of {peak_gflops:,.0f} GFLOP/s, measured",
    }


def _steps_table(model: Result, baseline: Result | None) -> Table:
    steps = model["steps"]
    columns = {"step": [step["step"] for step in steps], "ms": [f"{step['ms_per_image']:.3f}" for step in steps]}
    if baseline:
        baseline_ms = {step["step"]: f"{step['ms_per_image']:.3f}" for step in baseline["steps"]}
        columns["baseline ms"] = [baseline_ms.get(step["step"], "") for step in steps]
    columns["images/s if alone"] = [rate(step["images_per_second"]) for step in steps]
    return Table.of_columns("Steps, per image", columns)


def _slowest_table(unit: str, model: Result, baseline: Result | None) -> Table:
    """`unit` is `layer` or `operator`."""
    key = f"{unit}s"
    slowest = model[key][:_ROWS_SHOWN]
    columns = {unit: [row["name"] for row in slowest], "ms": [f"{row['ms']:.3f}" for row in slowest]}
    if baseline:
        baseline_ms = {row["name"]: f"{row['ms']:.3f}" for row in baseline[key]}
        columns["baseline ms"] = [baseline_ms.get(row["name"], "") for row in slowest]
    columns["%"] = [percent(row["share"]) for row in slowest]
    if unit == "layer":
        columns["MFLOPs per image"] = [f"{row['flops_per_image'] / 1e6:.1f}" for row in slowest]
        columns["% of peak"] = [percent(row["share_of_peak"]) for row in slowest]
    return Table.of_columns(f"The slowest {key}: raw times per call, under the profiler", columns)


def doctor_tables(result: Result) -> Iterator[Table]:
    """Which backends work here, and the machine's hardware and library versions."""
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
    """The store's entries and size, by kind."""
    rows = [[kind, f"{usage['entries']:,}", f"{usage['bytes'] / 1e6:,.1f}"] for kind, usage in result["kinds"].items()]
    yield Table(f"{result['store']} holds {result['bytes'] / 1e6:,.1f} MB.", ["kind", "entries", "MB"], rows)
