"""Commands that make a model: demo, run, sweep and export."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import potstill
from potstill.cli import options as shared
from potstill.errors import PotstillError
from potstill.progress import duration, say, speaks


def demo(out: Annotated[Path, Option(help="The run's folder.")] = Path("runs/demo")) -> None:
    """Run the whole job on built-in handwritten digits."""
    _shown(lambda: potstill.demo(out), _show_summary)


def run(
    source: Annotated[Path, Argument(help="Class folders, a label table, or a recipe (YAML).", show_default=False)],
    out: Annotated[Path | None, Option(help="The run's folder. By default runs/NAME.")] = None,
    unlabelled: Annotated[
        list[Path] | None, Option(help="A folder of more photos for the student. Repeatable.")
    ] = None,
    preset: shared.Preset = None,
    overrides: shared.Overrides = None,
    until: Annotated[str | None, Option(help="Stop after: data, teachers, ensemble, student or export.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check recipe and data, and print the plan.")] = False,
    device: shared.Device = None,
    labels: shared.Labels = None,
    group: shared.Group = None,
    root: shared.Root = None,
    empty: shared.Empty = None,
    skip_missing: shared.SkipMissing = False,
    rooms: shared.Rooms = None,
    pairs: Annotated[Path | None, Option(help="A table of pairs of photos that show one room, or do not.")] = None,
) -> None:
    """Train teachers and a student, export it, and check the files."""
    options = shared.data_options(labels, group, root, empty, skip_missing)
    options |= {"rooms": rooms, "pairs": pairs}
    options |= {"unlabelled": unlabelled, "preset": preset, "device": device, "until": until, "dry_run": dry_run}
    _shown(
        lambda: potstill.run(source, out, overrides=overrides or (), **options),
        _show_plan if dry_run else _show_summary,
    )


def sweep(
    recipe: Annotated[Path, Argument(help="A recipe with ranges under `sweep.search`.", show_default=False)],
    out: Annotated[Path | None, Option(help="The sweep's folder. By default runs/NAME-sweep.")] = None,
    trials: Annotated[int | None, Option(help="How many in all, counting those of an earlier call.")] = None,
    overrides: shared.Overrides = None,
    device: shared.Device = None,
) -> None:
    """Search a recipe's settings on validation data, and write the best recipe."""
    from potstill.report.tables import Table

    result = potstill.sweep(recipe, out, trials=trials, overrides=overrides or (), device=device)
    rows = [
        [
            str(row["trial"]),
            *(f"{value:.3g}" if isinstance(value, float) else str(value) for value in row["values"].values()),
            "" if row["val_loss"] is None else f"{row['val_loss']:.4f}",
            "best" if row is result["best"] else row["state"],
        ]
        for row in result["trials"]
    ]
    Table("Trials", ["trial", *result["best"]["values"], "validation loss", ""], rows).show()
    say(f"Next: potstill run {result['recipe']}")


def export(
    model: shared.Model,
    precision: Annotated[list[str] | None, Option(help="fp32, fp16 (the default) or int8. Repeatable.")] = None,
    tensorrt: Annotated[bool, Option("--tensorrt", help="Also build and check engines for this GPU.")] = False,
    strip: Annotated[bool, Option("--strip", help="Remove the photos and paths that the model holds.")] = False,
    data: Annotated[
        Path | None, Option(help="Labelled images to calibrate and check with. By default the run's.")
    ] = None,
    device: shared.Device = None,
    labels: shared.Labels = None,
    group: shared.Group = None,
    root: shared.Root = None,
    empty: shared.Empty = None,
    skip_missing: shared.SkipMissing = False,
) -> None:
    """Add ONNX files to a model, build TensorRT engines, or strip it of photos and paths."""
    options = shared.data_options(labels, group, root, empty, skip_missing)
    _shown(
        lambda: potstill.export_model(
            model, precision or (), tensorrt=tensorrt, strip=strip, data=data, device=device, **options
        ),
        _show_export,
    )


def _shown(work: Callable[[], dict[str, Any]], show: Callable[[dict[str, Any]], None]) -> None:
    """A failed check still has results to show."""
    try:
        result = work()
        if speaks():
            show(result)
    except PotstillError as failure:
        if failure.result:
            show(failure.result)
        raise


def _show_summary(summary: dict[str, Any]) -> None:
    from potstill.report.tables import rate, results_table

    if summary["model"]:
        serving = summary["serving"]
        speed = f"{rate(serving['files_per_second'])} files a second ({serving['setup']})"
        say(f"The model is {summary['model']}, with the id {summary['model_id']}. It labels {speed}.")
    if summary["results"]:
        results_table(summary["results"]).show()


def _show_plan(plan: dict[str, Any]) -> None:
    from potstill.report.tables import Table

    total: dict[str, Any] = {"step": "total", "what": ""} | {
        key: sum(step[key] for step in plan["steps"]) for key in ("seconds", "bytes")
    }
    rows = [[s["step"], s["what"], duration(s["seconds"]), f"{s['bytes'] / 1e6:,.0f}"] for s in (*plan["steps"], total)]
    title = f"Plan: preset {plan['recipe']['preset']} on {plan['device']}. Work already in {plan['store']} is skipped."
    Table(title, ["step", "", "estimated time", "estimated disk, MB"], rows).show()


def _show_export(result: dict[str, Any]) -> None:
    from potstill.artifact import Variant
    from potstill.report.tables import Table, parity_table, rate

    variants = {name: Variant.model_validate(values) for name, values in result["variants"].items()}
    parity_table(variants).show()
    rows = [
        [name, where, rate(speed), ""] for name, v in variants.items() for where, speed in v.images_per_second.items()
    ]
    rows += [
        [name, f"tensorrt on {engine['gpu']}", "", f"REJECTED: {'; '.join(engine['parity']['failures'])}"]
        for name, engine in result["engines"].items()
        if engine["parity"]["failures"]
    ]
    Table("Speed of the model alone.", ["file", "measured with", "images/s", ""], rows).show()
