"""The report's plots, each as the address of an SVG picture."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import cycle
from typing import Any, Concatenate

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from potstill.data.images import data_address
from potstill.evaluation.curves import threshold_curves
from potstill.evaluation.metrics import Outcomes
from potstill.report.tables import metric_name, printable

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "potstill",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "axes.axisbelow": True,
    "legend.frameon": False,
}
# Narrow, so that a phone shows the text at about its full size.
_INCHES = (3.9, 2.9)
_MARKERS = {"teacher": "^", "ensemble": "*", "student": "o", "control": "s", "refit": "P", "export": "D"}
_MOST_NAMED_CLASSES = 40
_MOST_NUMBERED_CLASSES = 20
_LONGEST_NAME = 32
_LONGEST_NAME_OF_TWO = 18
_LABEL_PIXELS = 12
_POINTER = {"arrowstyle": "-", "linewidth": 0.6, "shrinkA": 0, "shrinkB": 0}


def _plot[**Arguments](draw: Callable[Concatenate[Axes, Arguments], None]) -> Callable[Arguments, str]:
    """Turn a function that draws on axes into one that returns the picture's address."""

    @wraps(draw)
    def as_address(*arguments: Arguments.args, **options: Arguments.kwargs) -> str:
        # The browser sets the text in its own fonts, so glyphs that Matplotlib lacks do not matter.
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
            figure = Figure(_INCHES)
            file = io.BytesIO()
            draw(figure.add_subplot(), *arguments, **options)
            figure.savefig(file, format="svg", bbox_inches="tight", transparent=True, metadata={"Date": None})
        return data_address("image/svg+xml", file.getvalue())

    return as_address


def _short(name: str, from_the_middle: bool = False) -> str:
    if from_the_middle and len(name) > _LONGEST_NAME:
        return printable(f"{name[: _LONGEST_NAME // 2]}…{name[-10:]}")
    return printable(name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…")


def _finish(axes: Axes, xlabel: str, ylabel: str, legend: bool = True, percent: bool = True) -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel)
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if legend:
        longest = max((len(label) for label in axes.get_legend_handles_labels()[1]), default=0)
        columns = 2 if longest <= _LONGEST_NAME_OF_TWO else 1
        axes.legend(loc="upper center", bbox_to_anchor=(0.45, -0.2), ncols=columns, columnspacing=1)


@_plot
def frontier(axes: Axes, rows: Sequence[Mapping[str, Any]], head: str) -> None:
    """Each model's score for one head, with its interval, against its throughput."""
    rows = [row for row in rows if head in row["heads"] and row["images_per_second"]]
    for row, colour in zip(rows, cycle(matplotlib.color_sequences["tab10"])):
        score = row["heads"][head]
        marker = _MARKERS[row["role"]]
        bars = [[score["value"] - score["low"]], [score["high"] - score["value"]]]
        style: Any = {"fmt": marker, "color": colour, "elinewidth": 0.8, "markersize": 11 if marker == "*" else 6}
        axes.errorbar(row["images_per_second"], score["value"], bars, label=_short(row["name"]), **style)
    _log_speeds(axes)
    _finish(axes, "images a second, model alone", metric_name(rows[0]["heads"][head]["metric"]))


@_plot
def candidates(axes: Axes, rows: Sequence[Mapping[str, Any]]) -> None:
    """Each candidate's distance from the ensemble against its speed, with a line through the frontier."""
    best = [row for row in rows if row["on_frontier"]]
    axes.plot([row["files_per_second"] for row in best], [-100 * row["drop"] for row in best], color="#c3c9d1")
    for row, colour in zip(rows, cycle(matplotlib.color_sequences["tab10"])):
        style: Any = {"fmt": "*", "markersize": 13} if row["chosen"] else {"fmt": "o"}
        style |= {"color": colour, "elinewidth": 0.8, "label": _short(row["name"], from_the_middle=True)}
        axes.errorbar(row["files_per_second"], -100 * row["drop"], 100 * row["error"], **style)
    _log_speeds(axes)
    _finish(axes, "files a second (a star marks the one chosen)", "points against the ensemble", percent=False)


def _log_speeds(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))


@_plot
def training_curves(axes: Axes, rows: Sequence[Mapping[str, Any]]) -> None:
    """Each model's validation loss by epoch, with a dot on the epoch that was kept."""
    for row in rows:
        history = row["history"]
        axes.plot(history["val_loss"], marker="o", markevery=[history["best_epoch"]], label=_short(row["name"]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _finish(axes, "epoch (a dot marks the one kept)", "validation loss", percent=False)


@_plot
def learning_curve(axes: Axes, points: Sequence[Mapping[str, Any]], metric: str) -> None:
    """The validation error, with its interval, against the number of labelled training images."""
    images, error, low, high = ([point[key] for point in points] for key in ("images", "error", "low", "high"))
    axes.fill_between(images, low, high, alpha=0.15, linewidth=0)
    axes.plot(images, error, marker="o")
    axes.set_xscale("log")
    axes.set_xticks(images, [f"{point['images']:,}\n{point['share']:.0%}" for point in points])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    _finish(axes, "labelled training images", f"1 - {metric_name(metric)}", legend=False)


@_plot
def reliability(axes: Axes, sides: Mapping[str, Outcomes]) -> None:
    """How often each side's answers are right against their confidence. Calibrated ones lie on the diagonal."""
    axes.plot([0, 1], [0, 1], color="#98a2ad", linewidth=1, linestyle="--")
    for name, outcomes in sides.items():
        answers, confidence, right = outcomes.reliability()
        used = answers > 0
        mean_confidence = confidence[used] / answers[used]
        accuracy = right[used] / answers[used]
        label = f"{name}: error {outcomes.calibration_error():.1%}"
        (line,) = axes.plot(mean_confidence, accuracy, linewidth=1, label=label)
        dot_sizes = 8 + 120 * np.sqrt(answers[used] / max(1, answers.sum()))
        axes.scatter(mean_confidence, accuracy, dot_sizes, color=line.get_color())
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _finish(axes, "confidence (larger dots hold more answers)", "right")


@_plot
def thresholds(axes: Axes, outcomes: Outcomes, chosen: float) -> None:
    """Precision, recall, F1 and the share of images without a label at each threshold, with the chosen one marked."""
    curves = threshold_curves(outcomes)
    thresholds = curves.pop("threshold")
    for name, values in curves.items():
        axes.plot(thresholds, values, label=metric_name(name))
    if outcomes.head.multi:
        axes.axhline((outcomes.targets == 0).all(axis=1).mean(), color="C3", linestyle=":", label="truly have none")
    axes.axvline(chosen, color="#1c2430", linestyle="--", linewidth=1, label=f"threshold {chosen:.2f}")
    axes.set_xlim(0, 1)
    _finish(axes, "threshold", "")


@_plot
def confusion(axes: Axes, counts: np.ndarray, classes: Sequence[str]) -> None:
    """The confusion matrix, shaded by each answer's share of its label. Many classes leave no room for text."""
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    count = len(classes)
    inches = min(7, 2.2 + 0.2 * count) if count <= _MOST_NAMED_CLASSES else _INCHES[0]
    assert isinstance(axes.figure, Figure)
    axes.figure.set_size_inches(inches, inches)
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.grid(False)
    if count <= _MOST_NAMED_CLASSES:
        axes.set_xticks(range(count), list(map(_short, classes)), rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(count), list(map(_short, classes)))
    if count <= _MOST_NUMBERED_CLASSES:
        for true, answer in np.argwhere(counts):
            colour = "white" if shares[true, answer] > 0.35 else "#1c2430"
            axes.text(answer, true, str(counts[true, answer]), ha="center", va="center", color=colour, size=8)
    numbered = " (by class number)" if count > _MOST_NAMED_CLASSES else ""
    _finish(axes, f"answer{numbered}", f"label{numbered}", legend=False, percent=False)


@_plot
def roofline(
    axes: Axes,
    layers: Sequence[Mapping[str, Any]],
    peaks: Mapping[str, float],
    bandwidth: float,
    labels: Mapping[str, str],
) -> None:
    """Each layer's speed against its operations per byte, under the limits that the peaks and the bandwidth set."""
    intensities = np.array([row["flops_per_image"] / row["bytes_per_image"] for row in layers])
    speeds = np.array([row["flops_per_second"] for row in layers]) / 1e9
    times = np.array([row["ms"] for row in layers])
    least = min(intensities.min(), min(peaks.values()) / bandwidth) / 2
    most = max(intensities.max(), max(peaks.values()) / bandwidth) * 2
    for precision, peak in peaks.items():
        corners = np.array([least, peak / bandwidth, most])
        (line,) = axes.plot(corners, np.minimum(corners * bandwidth, peak) / 1e9, linewidth=1.2, label=precision)
        chosen = np.array([row["precision"] == precision for row in layers])
        sizes = 10 + 90 * times[chosen] / times.max()
        axes.scatter(intensities[chosen], speeds[chosen], sizes, color=line.get_color(), alpha=0.55, linewidths=0)
    axes.set(xscale="log", yscale="log", xlim=(least, most))
    axes.autoscale_view()
    taken: list[np.ndarray] = []
    for row, place in zip(layers, zip(intensities, speeds, strict=True), strict=True):
        on_screen = axes.transData.transform(place)
        if row["name"] in labels and all(np.abs(on_screen - other).max() > _LABEL_PIXELS for other in taken):
            axes.annotate(labels[row["name"]], place, (14, -14), textcoords="offset points", arrowprops=_POINTER)
            taken.append(on_screen)
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
        axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.legend(loc="lower right")
    _finish(axes, "operations per byte", "GFLOP/s", legend=False, percent=False)
