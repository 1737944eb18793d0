"""One plain table type, which the terminal, Markdown and HTML all show. Cells are text, never markup."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from potstill.artifact import Variant
from potstill.errors import some

METRIC_NAMES = {"micro_f1": "micro-F1", "macro_f1": "macro-F1", "map": "mAP", "auroc": "AUROC"}

_NUMBER = re.compile(r"[-+]?[\d,.]+\W*( \(.*\)|(?<=± )[\d.]+)?|")


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    @property
    def numeric(self) -> list[bool]:
        return [at > 0 and all(_NUMBER.fullmatch(row[at]) for row in self.rows) for at in range(len(self.header))]

    def show(self) -> None:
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
        rule = ["--:" if numeric else "---" for numeric in self.numeric]
        lines = [map(markdown_text, self.header), rule, *(map(markdown_text, row) for row in self.rows)]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def printable(text: str) -> str:
    """Without control characters, which could steer a terminal and are not allowed in XML."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)


def markdown_text(text: object) -> str:
    return re.sub(r"([\\`*\[\]<>|&#~$@]|\b_|_\b)", r"\\\1", printable(str(text)))


def percent(value: float | None) -> str:
    return "" if value is None else f"{100 * value:.1f}"


def with_interval(estimate: Mapping[str, Any]) -> str:
    return f"{percent(estimate['value'])} ({percent(estimate['low'])}–{percent(estimate['high'])})"


def metric_with_interval(details: Mapping[str, Any], metric: str) -> str:
    value, interval = details["metrics"][metric], details["intervals"].get(metric)
    return with_interval({"value": value, "low": interval[0], "high": interval[1]}) if interval else percent(value)


def export_name(variant: str) -> str:
    return f"ONNX {variant}"


def rate(per_second: float | None) -> str:
    return "" if per_second is None else f"{per_second:,.{int(per_second < 100)}f}"


def metric_name(metric: str) -> str:
    return METRIC_NAMES.get(metric, metric.replace("_", " "))


def results_table(results: Sequence[Mapping[str, Any]]) -> Table:
    heads = {name: score for result in results for name, score in result["heads"].items()}
    repeated = {name: own for row in results for name, score in row["heads"].items() if (own := score.get("seeds"))}
    uneven = [name for name, score in heads.items() if score["metric"] == "balanced_accuracy"]
    header = [
        "model",
        *(f"{name}: {metric_name(score['metric'])} %" for name, score in heads.items()),
        *(f"{name}: {column}" for name in uneven for column in ("accuracy %", "worst class's recall")),
        *(f"{name}: mean ± sd of {len(own['values'])} seeds" for name, own in repeated.items()),
        "MB",
        "images/s",
        "",
    ]
    rows = [
        [
            result["name"],
            *(with_interval(result["heads"][name]) if name in result["heads"] else "" for name in heads),
            *(cell for name in uneven for cell in _beside_balanced(result["heads"].get(name))),
            *(_spread(result["heads"].get(name, {}).get("seeds")) for name in repeated),
            f"{result['bytes'] / 1e6:,.1f}",
            rate(result["images_per_second"]),
            result["note"],
        ]
        for result in results
    ]
    images = (
        f"{results[0]['images']:,} "
        + {"test": "test images", "val": "validation images, which also guided training"}[results[0]["split"]]
    )
    title = f"Results on {images}, with 95% intervals. Speeds are of the model alone."
    for name, score in heads.items():
        # The results of models from earlier releases lack it.
        if "commonest_class" in score:
            title += f" For {name}, {commonest_class(score)}."
    if by_model := results[0].get("model_labelled"):
        title += f" {by_model:,} of the images are model-labelled, so these scores measure agreement with a model."
    return Table(title, header, rows)


def commonest_class(score: Mapping[str, Any]) -> str:
    """What a model that knows nothing would score, from a single-label head's headline."""
    commonest = score["commonest_class"]
    text = f"always answering {commonest['name']!r} scores {percent(commonest['accuracy'])}% accuracy"
    if score["metric"] == "balanced_accuracy":
        text += f" and {percent(commonest['balanced_accuracy'])}% balanced accuracy"
    return text


def worst_class(score: Mapping[str, Any]) -> str:
    """The lowest recall with its image count, and the classes that have none, from a single-label head's headline."""
    worst, unmeasured = score["worst_class"], score["unmeasured_classes"]
    found = round(worst["recall"] * worst["images"])
    text = f"{worst['name']} {percent(worst['recall'])}% ({found:,} of {worst['images']:,})"
    if unmeasured:
        return f"{some(unmeasured, 3)} cannot be measured (no image); {text}"
    return text


def class_remarks(score: Mapping[str, Any]) -> str:
    """Both of the above as sentences. Empty for a multi-label head."""
    if "commonest_class" not in score:
        return ""
    return f"Worst class's recall: {worst_class(score)}. For comparison, {commonest_class(score)}."


def _beside_balanced(score: Mapping[str, Any] | None) -> list[str]:
    return [percent(score["accuracy"]), worst_class(score)] if score else ["", ""]


def _spread(seeds: Mapping[str, Any] | None) -> str:
    return f"{percent(seeds['mean'])} ± {percent(seeds['sd'])}" if seeds else ""


def parity_table(variants: Mapping[str, Variant]) -> Table:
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
    if variant.undecided:
        return f"UNDECIDED: {variant.parity['val'].failures[0]}"
    if not variant.passed:
        return f"REJECTED: {'; '.join(variant.parity['val'].failures)}"
    kept = len(variant.kept_in_float)
    return "parity passed" + f", {kept} layer{'s' * (kept > 1)} kept in float" * bool(kept)
