"""`potstill run`, and `potstill demo`, which is a run on built-in data."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import potstill
from potstill.cli import options as shared
from potstill.cli.printing import show_even_if_failed
from potstill.errors import BadInput
from potstill.progress import duration, say


def demo(
    out: Annotated[Path, Option(help="The run's folder.")] = Path("runs/demo"),
    seed: Annotated[int, Option(help="The random seed for training.")] = 0,
) -> None:
    """Train and export a model on built-in drawings, of which only a few have labels."""
    from potstill.data.shapes import shapes_folder

    show_even_if_failed(lambda: potstill.demo(out, seed), _show_summary)
    model, shapes = out / "model", shapes_folder()
    commands: dict[str, list[str | Path]] = {
        "Label an image": ["predict", model, shapes / "images" / "test-0003.png"],
        "See the score of each class": ["evaluate", model, shapes / "labels.csv"],
        "Measure its speed": ["bench", model],
        "Train on your own photos, from class folders or a table": ["run", "PHOTOS", "--unlabelled", "MORE_PHOTOS"],
    }
    print(f"\nOpen {out / 'report.html'} for the report. Then try these:")
    for purpose, arguments in commands.items():
        print(f"  # {purpose}\n  potstill {shlex.join(map(str, arguments))}")


def run(
    source: Annotated[
        str | None,
        Argument(
            help="The path or URL of class folders, a label table or shards, or the path of a recipe in YAML.",
            show_default=False,
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="The folder for the model and the report. The default is runs/NAME, named after the data."),
    ] = None,
    unlabelled: Annotated[
        list[str] | None,
        Option(help="A folder of photos without labels, which the teachers label for the student. Repeatable."),
    ] = None,
    teachers: Annotated[
        list[str] | None,
        Option(
            "--teacher",
            help="Use this model folder or backbone as a teacher, in place of the recipe's teachers. Repeatable.",
        ),
    ] = None,
    start_from: Annotated[
        str | None,
        Option(metavar="MODEL", help="Start the student from this model's weights, and use the model as its teacher."),
    ] = None,
    minutes: Annotated[
        float | None,
        Option(help="Choose teachers, candidates and epochs so that the run ends within this many minutes."),
    ] = None,
    preset: shared.Preset = None,
    overrides: shared.Overrides = None,
    until: Annotated[
        str | None, Option(help="Stop after this stage: data, teachers, ensemble, student or export.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the recipe and the data, print the plan, and train nothing.")
    ] = False,
    device: shared.Device = None,
    labels: shared.Labels = None,
    group: shared.Group = None,
    root: shared.Root = None,
    empty: shared.Empty = None,
    skip_missing: shared.SkipMissing = False,
    rooms: shared.Rooms = None,
    pairs: Annotated[
        str | None, Option(help="A table that says whether pairs of photos show the same room, for tours.")
    ] = None,
) -> None:
    """Train teachers and a student, export it, and check the files."""
    data = source or (unlabelled[0] if unlabelled and teachers else None)
    if data is None:
        raise BadInput("Give class folders, a label table or a recipe, or else --teacher with --unlabelled.")
    options = shared.data_options(labels, group, root, empty, skip_missing)
    options |= {"rooms": rooms, "pairs": pairs, "minutes": minutes, "teachers": teachers, "start_from": start_from}
    options |= {"unlabelled": unlabelled, "preset": preset, "device": device, "until": until, "dry_run": dry_run}
    show_even_if_failed(
        lambda: potstill.run(data, out, overrides=overrides or (), **options),
        _show_plan if dry_run else _show_summary,
    )


def _show_summary(summary: Mapping[str, Any]) -> None:
    from potstill.report.outcome import candidates_table, other_commands, outcome_sentences
    from potstill.report.tables import printable, rate, results_table

    if search := summary.get("search"):
        candidates_table(search).show()
        for name, command in other_commands(search).items():
            print(printable(f"To train {name} instead:"), printable(command), sep="\n  ")
        print()
    if summary["results"]:
        results_table(summary["results"]).show()
    if summary["model"]:
        serving = summary["serving"]
        speed = f"{rate(serving['files_per_second'])} files a second ({serving['setup']})"
        say(f"The model is {summary['model']}, with the id {summary['model_id']}. It labels {speed}.")
    if "next_step" in summary:
        print(*map(printable, outcome_sentences(summary)), sep="\n")


def _show_plan(plan: Mapping[str, Any]) -> None:
    from potstill.report.tables import Table

    total = {key: sum(step[key] for step in plan["steps"]) for key in ("seconds", "bytes")}
    steps: list[Mapping[str, Any]] = [*plan["steps"], {"step": "total", "what": "", **total}]
    rows = [[step["step"], step["what"], duration(step["seconds"]), f"{step['bytes'] / 1e6:,.0f}"] for step in steps]
    title = f"Plan: preset {plan['recipe']['preset']} on {plan['device']}. Work already in {plan['store']} is skipped."
    Table(title, ["step", "", "estimated time", "estimated disk, MB"], rows).show()
