"""`potstill export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import potstill
from potstill.cli import options as shared
from potstill.cli.printing import show_even_if_failed


def export(
    model: shared.Model,
    precision: Annotated[
        list[str] | None, Option(help="The precision of the file to add: fp32, fp16 (the default) or int8. Repeatable.")
    ] = None,
    tensorrt: Annotated[
        bool, Option("--tensorrt", help="Also build TensorRT engines for this GPU, and check their parity.")
    ] = False,
    strip: Annotated[bool, Option("--strip", help="Remove the photos and paths that the model holds.")] = False,
    triton: Annotated[
        Path | None, Option(metavar="DIR", help="Write a Triton model repository into this folder.")
    ] = None,
    triton_name: Annotated[str, Option(help="The model's name in that repository.")] = "classifier",
    data: Annotated[
        str | None,
        Option(
            help="Labelled images for calibration and the parity check. The default is the data that the model "
            "was trained on."
        ),
    ] = None,
    unlabelled: Annotated[
        list[str] | None,
        Option(help="A folder of photos without labels, to use with --data or in its place. Repeatable."),
    ] = None,
    device: shared.Device = None,
    labels: shared.Labels = None,
    group: shared.Group = None,
    root: shared.Root = None,
    empty: shared.Empty = None,
    skip_missing: shared.SkipMissing = False,
) -> None:
    """Add ONNX files to a model, build TensorRT engines, write a Triton repository, or strip photos and paths."""
    options = shared.data_options(labels, group, root, empty, skip_missing)
    options |= {"unlabelled": unlabelled, "triton": triton, "triton_name": triton_name}
    show_even_if_failed(
        lambda: potstill.export_model(
            model, precision or (), tensorrt=tensorrt, strip=strip, data=data, device=device, **options
        ),
        _show_export,
    )


def _show_export(result: Mapping[str, Any]) -> None:
    from potstill.artifact import Variant
    from potstill.report.tables import Table, parity_table, rate

    variants = {name: Variant.model_validate(values) for name, values in result["variants"].items()}
    parity_table(variants).show()
    rows = [
        [name, where, rate(speed), ""]
        for name, variant in variants.items()
        for where, speed in variant.images_per_second.items()
    ]
    rows += [
        [name, f"tensorrt on {engine['gpu']}", "", f"REJECTED: {'; '.join(engine['parity']['failures'])}"]
        for name, engine in result["engines"].items()
        if engine["parity"]["failures"]
    ]
    Table("Speed of the model alone.", ["file", "measured with", "images/s", ""], rows).show()
