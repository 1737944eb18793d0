"""What a run says of its student, in the terminal and in the report."""

from collections.abc import Mapping
from typing import Any

from potstill.artifact import Variant
from potstill.report.tables import Table, percent, rate

_TRIALS = {"heads": "heads alone", "tuned": "briefly tuned"}


def candidates_table(search: Mapping[str, Any]) -> Table:
    """The candidates that the search tried, from the fastest to the slowest."""
    rows = [
        [
            row["name"],
            f"{percent(row['drop'])} ± {percent(row['error'])}",
            _TRIALS[row["trial"]],
            rate(row["images_per_second"]),
            rate(row["files_per_second"]),
            "timed" if row["timed"] else "estimated",
            "chosen" if row["chosen"] else "on the frontier" if row["on_frontier"] else "",
        ]
        for row in search["candidates"]
    ]
    title = (
        f"Candidates for the student, judged on {search['images']:,} photos outside the test split, with standard "
        f"errors. Full training may narrow each gap. Speeds are on {search['device']}."
    )
    return Table(title, ["candidate", "points below ensemble", "after", "images/s", "files/s", "speed", ""], rows)


def other_commands(search: Mapping[str, Any]) -> dict[str, str]:
    """By name, the command for each candidate on the frontier but the chosen one."""
    return {row["name"]: row["command"] for row in search["candidates"] if row["on_frontier"] and not row["chosen"]}


def outcome_sentences(summary: Mapping[str, Any]) -> list[str]:
    """Why this model shipped, what distillation gained, and what to try next."""
    sentences = [*reasons(summary), *distillation_gains(summary), f"Next: {summary['next_step']}"]
    if search := summary.get("search"):
        chosen = next(row for row in search["candidates"] if row["chosen"])
        sentences[0] = f"The student is {chosen['name']}. {sentences[0]}"
    return sentences


def reasons(summary: Mapping[str, Any]) -> list[str]:
    """Why this backbone was chosen, and why the distilled student or its control ships."""
    sentences = [summary["search"]["reason"]] if summary.get("search") else []
    if scores := summary.get("validation"):
        verdict = "so the control ships" if summary["shipped"] == "control" else "so the student ships"
        sentences.append(
            f"On validation images the distilled student scored {percent(scores['student'])}%, and its control, "
            f"trained on the labels alone, {percent(scores['control'])}%, {verdict}. Test scores decide nothing."
        )
    return sentences


def distillation_gains(summary: Mapping[str, Any]) -> list[str]:
    """For each head, how far the distilled student is from its control."""
    sentences = []
    for head, gain in summary.get("gained_over_control", {}).items():
        verb = "gained" if gain["value"] >= 0 else "lost"
        interval = f"{100 * gain['low']:+.1f} to {100 * gain['high']:+.1f}"
        noise = ", which is within noise" if gain["low"] <= 0 <= gain["high"] else ""
        sentences.append(
            f"On {head}, distillation {verb} {percent(abs(gain['value']))} points against the same model trained on "
            f"the labels alone (paired 95% interval {interval}){noise}."
        )
    return sentences


def about_int8(variants: Mapping[str, Variant], serving: str) -> str:
    """Why the INT8 file serves or does not. Empty if there is none."""
    if "int8" not in variants:
        return ""
    if serving == "int8":
        return "INT8 passed parity, and is the fastest file on this CPU."
    if variants["int8"].passed:
        return "INT8 passed parity, but is not clearly faster on this CPU."
    if variants["int8"].undecided:
        return "INT8 is not used, since there were too few photos to check its parity."
    return "INT8 is not used, since it failed parity."


def failures(variants: Mapping[str, Variant], summary: Mapping[str, Any]) -> list[str]:
    """Why the run did not pass, if it did not. A rejected INT8 file fails no run."""
    sentences = [
        f"The {name} file failed parity, and is not used: {'; '.join(variant.parity['val'].failures)}."
        for name, variant in variants.items()
        if not variant.passed and variant.precision != "int8"
    ]
    return [*sentences, summary["missed_budget"]] if "missed_budget" in summary else sentences
