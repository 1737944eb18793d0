"""One plain table type, which the terminal, Markdown and HTML all show. Cells are text, never markup."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from potstill.artifact import Variant
from potstill.errors import first_few

METRIC_NAMES = {"micro_f1": "micro-F1", "macro_f1": "macro-F1", "map": "mAP", "auroc": "AUROC"}

_NUMBER = re.compile(r"[-+]?[\d,.]+\W*( \(.*\)|(?<=± )[\d.]+)?|")


@dataclass(frozen=True)
class Table:
    """Rows of text under a title and a header."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    @classmethod
    def of_columns(cls, title: str, columns: Mapping[str, Sequence[str]]) -> "Table":
        """A table from each column's cells, by its heading."""
        return cls(title, list(columns), list(zip(*columns.values(), strict=True)))

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds only numbers, which are aligned right. The first never counts."""
        return [at > 0 and all(_NUMBER.fullmatch(row[at]) for row in self.rows) for at in range(len(self.header))]

    def show(self) -> None:
        """Print the table to standard output."""
        from rich import box, console, table, text

        def plain(cell: str) -> text.Text:
            return text.Text(printable(cell))

        shown = table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for name, numeric in zip(self.header, self.numeric, strict=True):
            shown.add_column(plain(name), justify="right" if numeric else "left", overflow="fold")
        for row in self.rows:
            shown.add_row(*map(plain, row))
        output = console.Console(width=None if sys.stdout.isatty() else 240)
        output.print(plain(self.title), style="bold")
        output.print(shown)

    def markdown(self) -> str:
        """The table in Markdown, without its title."""
        rule = ["--:" if numeric else "---" for numeric in self.numeric]
        lines = [map(markdown_text, self.header), rule, *(map(markdown_text, row) for row in self.rows)]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def printable(text: str) -> str:
    """The text with spaces for control characters, which could steer a terminal and are not allowed in XML."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)


def markdown_text(text: object) -> str:
    """The text escaped so that Markdown shows it as it is."""
    return re.sub(r"([\\`*\[\]<>|&#~$@]|\b_|_\b)", r"\\\1", printable(str(text)))


def percent(value: float | None) -> str:
    """A share in per cent, without the sign. Empty for None."""
    return "" if value is None else f"{100 * value:.1f}"


def with_interval(estimate: Mapping[str, Any]) -> str:
    """A share and its interval in per cent, as in `91.2 (88.0–93.7)`."""
    return f"{percent(estimate['value'])} ({percent(estimate['low'])}–{percent(estimate['high'])})"


def metric_with_interval(details: Mapping[str, Any], metric: str) -> str:
    """One metric of a head's detailed score in per cent, with its interval if it has one."""
    value = details["metrics"][metric]
    interval = details["intervals"].get(metric)
    return with_interval({"value": value, "low": interval[0], "high": interval[1]}) if interval else percent(value)


def export_name(variant: str) -> str:
    """The name under which an exported file appears among a run's results."""
    return f"ONNX {variant}"


def rate(per_second: float | None) -> str:
    """A throughput, with one decimal if it is below 100. Empty for None."""
    if per_second is None:
        return ""
    return f"{per_second:,.1f}" if per_second < 100 else f"{per_second:,.0f}"


def metric_name(metric: str) -> str:
    """A metric's name as people write it."""
    return METRIC_NAMES.get(metric, metric.replace("_", " "))


def results_table(results: Sequence[Mapping[str, Any]]) -> Table:
    """A run's models, each with its score for each head, its size and its speed."""
    heads = {name: score for result in results for name, score in result["heads"].items()}
    seeds = {name: score["seeds"] for row in results for name, score in row["heads"].items() if score.get("seeds")}
    uneven = [name for name, score in heads.items() if score["metric"] == "balanced_accuracy"]
    # The results of models from earlier releases lack it.
    coverages = [result.get("coverage", {}) for result in results]
    selective = {name: score["metric"] for coverage in coverages for name, score in coverage.items()}
    header = [
        "model",
        *(f"{name}: {metric_name(score['metric'])} %" for name, score in heads.items()),
        *(f"{name}: {metric} %" for name, metric in selective.items()),
        *(f"{name}: {column}" for name in uneven for column in ("accuracy %", "worst class's recall")),
        *(f"{name}: mean ± sd of {len(spread['values'])} seeds" for name, spread in seeds.items()),
        "MB",
        "images/s",
        "",
    ]
    rows = [
        [
            result["name"],
            *(with_interval(result["heads"][name]) if name in result["heads"] else "" for name in heads),
            *(with_interval(coverage[name]) if name in coverage else "" for name in selective),
            *(cell for name in uneven for cell in _beside_balanced(result["heads"].get(name))),
            *(_spread(result["heads"].get(name, {}).get("seeds")) for name in seeds),
            f"{result['bytes'] / 1e6:,.1f}",
            rate(result["images_per_second"]),
            result["note"],
        ]
        for result, coverage in zip(results, coverages, strict=True)
    ]
    return Table(_results_title(results[0], heads), header, rows)


def _results_title(result: Mapping[str, Any], heads: Mapping[str, Any]) -> str:
    images = {"test": "test images", "val": "validation images, which also guided training"}[result["split"]]
    title = f"Results on {result['images']:,} {images}, with 95% intervals. Speeds are of the model alone."
    for name, score in heads.items():
        # The results of models from earlier releases lack it.
        if "commonest_class" in score:
            title += f" For {name}, {commonest_class(score)}."
    if by_model := result.get("model_labelled"):
        title += f" {by_model:,} of the images are model-labelled, so these scores measure agreement with a model."
    return title


def commonest_class(score: Mapping[str, Any]) -> str:
    """What a model that knows nothing would score, from a single-label head's headline."""
    commonest = score["commonest_class"]
    text = f"always answering {commonest['name']!r} scores {percent(commonest['accuracy'])}% accuracy"
    if score["metric"] == "balanced_accuracy":
        text += f" and {percent(commonest['balanced_accuracy'])}% balanced accuracy"
    return text


def worst_class(score: Mapping[str, Any]) -> str:
    """The lowest recall with its image count, and the classes that have none, from a single-label head's headline."""
    worst = score["worst_class"]
    unmeasured = score["unmeasured_classes"]
    right = round(worst["recall"] * worst["images"])
    text = f"{worst['name']} {percent(worst['recall'])}% ({right:,} of {worst['images']:,})"
    if unmeasured:
        return f"{first_few(unmeasured, 3)} cannot be measured (no image); {text}"
    return text


def class_remarks(score: Mapping[str, Any]) -> str:
    """Sentences on a head's worst class and on the score of a constant answer. Empty for a multi-label head."""
    if "commonest_class" not in score:
        return ""
    return f"Worst class's recall: {worst_class(score)}. For comparison, {commonest_class(score)}."


def _beside_balanced(score: Mapping[str, Any] | None) -> list[str]:
    return [percent(score["accuracy"]), worst_class(score)] if score else ["", ""]


def _spread(seeds: Mapping[str, Any] | None) -> str:
    return f"{percent(seeds['mean'])} ± {percent(seeds['sd'])}" if seeds else ""


def parity_table(variants: Mapping[str, Variant]) -> Table:
    """How far each exported file's answers are from the student's, on each split that was compared."""
    rows = [
        [
            name,
            "not test" if (split, variant.precision) == ("val", "int8") else split,
            f"{parity.images:,}",
            f"{parity.max_score_difference:.6f}",
            f"{parity.changed:.2%}",
            f"{parity.changed_beyond_ties:.2%}",
            ", ".join(f"{head} {100 * change.metric_change:+.2f}" for head, change in parity.heads.items()),
            verdict(variant) if split == "val" else "",
        ]
        for name, variant in variants.items()
        for split, parity in variant.parity.items()
    ]
    header = ["file", "split", "images", "largest score change", "decisions changed", "near-ties aside", "points", ""]
    return Table("Parity with the student. Test images are only reported.", header, rows)


def verdict(variant: Variant) -> str:
    """Whether an exported file passed parity, and why not if it did not."""
    if variant.undecided:
        return f"UNDECIDED: {variant.parity['val'].failures[0]}"
    if not variant.passed:
        return f"REJECTED: {'; '.join(variant.parity['val'].failures)}"
    kept = len(variant.kept_in_float)
    if not kept:
        return "parity passed"
    return f"parity passed, {kept} {'layer' if kept == 1 else 'layers'} kept in float"
