"""What a run says of its student, in the terminal and in the report."""

from collections.abc import Mapping
from typing import Any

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
        f"Candidates for the student, judged on {search['images']:,} photos that are not for testing, with standard "
        f"errors. Full training may bring each closer. Speeds are on {search['device']}."
    )
    return Table(title, ["candidate", "points below ensemble", "after", "images/s", "files/s", "speed", ""], rows)


def other_commands(search: Mapping[str, Any]) -> dict[str, str]:
    """By name, the command for each candidate on the frontier but the chosen one."""
    return {row["name"]: row["command"] for row in search["candidates"] if row["on_frontier"] and not row["chosen"]}


def outcome_sentences(summary: Mapping[str, Any]) -> list[str]:
    """Why this model shipped, what distillation gained, and what to try next."""
    sentences = []
    if search := summary.get("search"):
        chosen = next(row for row in search["candidates"] if row["chosen"])
        sentences.append(f"The student is {chosen['name']}. {search['reason']}")
    if summary["shipped"] == "control":
        sentences.append("Its control, trained on the labels alone, was better on validation data, and ships.")
    for head, gain in summary.get("gained_over_control", {}).items():
        verb = "gained" if gain["value"] >= 0 else "lost"
        interval = f"{100 * gain['low']:+.1f} to {100 * gain['high']:+.1f}"
        noise = ", which is within noise" if gain["low"] <= 0 <= gain["high"] else ""
        sentences.append(
            f"On {head}, distillation {verb} {percent(abs(gain['value']))} points against the same model trained on "
            f"the labels alone (paired 95% interval {interval}){noise}."
        )
    return [*sentences, f"Next: {summary['next_step']}"]
