"""The tables that show the results of evaluate, bench, doctor and store in a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from potstill.report.tables import Table, class_remarks, metric_name, metric_with_interval, percent, rate
from potstill.runtime.runner import RuntimeConfig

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
        timings = {f"batch {timing['batch_size']}": timing for timing in run["model_alone"]}
        if varying := run["varying_batches"]:
            timings[f"varying, 1 to {varying['batch_sizes'][-1]}"] = varying
        if run["from_files"]:
            timings["from files"] = run["from_files"]
        memory = run["peak_memory"]
        peak = f"{memory['host_mb']:,.0f} MB"
        if memory["gpu_mb"] is not None:
            peak += f", and {memory['gpu_mb']:,.0f} MB on the GPU"
        lines = [f"{RuntimeConfig(**run['setup'])}. Peak memory {peak}. With 95% intervals."]
        if not all(all(timing["latency_ms"].values()) for timing in timings.values()):
            lines.append("An empty percentile needs more calls: raise --seconds.")
        if result["max_latency_ms"]:
            lines.append(_best_batch(run, result["max_latency_ms"]))
        if varying:
            lines.append(f"A call after a change of size takes {with_range(varying['slowdown'], '.2f')} times as long.")
        yield Table(" ".join(lines), header, [_timing_row(*named, priced) for named in timings.items()])


def _best_batch(run: Result, limit: float) -> str:
    timings = {timing["batch_size"]: timing for timing in run["model_alone"]}
    if (size := run["best_batch_size"]) is None:
        return f"No batch size has a p95 latency within {limit:g} ms."
    best = timings[size]["images_per_second"]
    finding = f"Within {limit:g} ms at p95, the best batch size is {size}, with {rate(best['value'])} images/s."
    as_fast = [
        other
        for other, timing in timings.items()
        if other < size and timing["images_per_second"]["high"] >= best["low"]
    ]
    return f"{finding} Its lead over {min(as_fast)} may be noise." if as_fast else finding


def _timing_row(name: str, timing: Result, priced: bool) -> list[str]:
    latencies = [with_range(latency, ".2f") for latency in timing["latency_ms"].values()]
    row = [name, f"{timing['calls']:,}", *latencies, with_range(timing.get("images_per_second"), ",.0f")]
    if priced:
        row.append(f"{timing['cost_per_million']:.3f}" if "cost_per_million" in timing else "")
    return row


def with_range(estimate: Result | None, form: str, between: str = "–") -> str:
    """A measurement and its interval, each number in this format. Empty for None."""
    if estimate is None:
        return ""
    return f"{estimate['value']:{form}} ({estimate['low']:{form}}{between}{estimate['high']:{form}})"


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
