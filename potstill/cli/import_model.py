"""`potstill import`."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import potstill
from potstill.errors import first_few

_INPUT, _OUTPUT = "What the model takes", "What the model gives"
_RESIZE_HELP = (
    "How a photo is made square: stretch, crop (the centre) or pad (with grey). The default is what the source "
    "states, or else stretch."
)


def import_model(
    source: Annotated[
        str, Argument(help="An ONNX file, or a timm or transformers classifier's folder or name.", show_default=False)
    ],
    out: Annotated[Path, Option(help="The model folder to make.", show_default=False)],
    size: Annotated[
        int | None, Option(help="The width and height of the model's input, in pixels.", rich_help_panel=_INPUT)
    ] = None,
    mean: Annotated[
        str | None,
        Option(metavar="R,G,B", help="The mean that is subtracted from each colour channel.", rich_help_panel=_INPUT),
    ] = None,
    std: Annotated[
        str | None,
        Option(
            metavar="R,G,B",
            help="The standard deviation by which each channel is then divided.",
            rich_help_panel=_INPUT,
        ),
    ] = None,
    scale: Annotated[
        float | None,
        Option(
            help="The value of a white pixel before --mean and --std apply. The default is 1, or 255 if the "
            "mean is above 1.",
            rich_help_panel=_INPUT,
        ),
    ] = None,
    bgr: Annotated[
        bool,
        Option(
            "--bgr",
            help="The model takes its channels as blue, green, red. Give --mean and --std in that order too.",
            rich_help_panel=_INPUT,
        ),
    ] = False,
    resize: Annotated[str | None, Option(help=_RESIZE_HELP, rich_help_panel=_INPUT)] = None,
    resize_to: Annotated[
        int | None,
        Option(help="Resize the shorter side to this many pixels, and then crop the centre.", rich_help_panel=_INPUT),
    ] = None,
    filter: Annotated[
        str | None, Option(help="The resizing filter: bilinear, bicubic, nearest or lanczos.", rich_help_panel=_INPUT)
    ] = None,
    classes: Annotated[
        str | None,
        Option(
            metavar="A,B,...",
            help="The class names in the order of the scores, or a .txt file with one name on each line.",
            rich_help_panel=_OUTPUT,
        ),
    ] = None,
    multi_label: Annotated[
        bool, Option("--multi-label", help="Any number of classes may apply to a photo.", rich_help_panel=_OUTPUT)
    ] = False,
    scores: Annotated[
        str | None,
        Option(
            help="What the output holds: logits or probabilities. By default, potstill runs the model to find out.",
            rich_help_panel=_OUTPUT,
        ),
    ] = None,
    output: Annotated[
        str | None, Option(help="The name of the ONNX output that holds the scores.", rich_help_panel=_OUTPUT)
    ] = None,
    head: Annotated[
        str | None,
        Option(help="The name of the column for the predicted class. The default is label.", rich_help_panel=_OUTPUT),
    ] = None,
) -> None:
    """Make a model folder from a classifier that potstill did not train."""
    result = potstill.import_model(
        source,
        out,
        classes=classes,
        size=size,
        mean=mean,
        std=std,
        scale=scale,
        bgr=bgr or None,
        resize=resize,
        resize_to=resize_to,
        filter=filter,
        multi_label=multi_label or None,
        scores=scores,
        output=output,
        head=head,
    )
    _show_import(result)


def _show_import(result: Mapping[str, Any]) -> None:
    from potstill.report.tables import printable
    from potstill.spec import ModelSpec

    spec, folder = ModelSpec.model_validate(result["spec"]), result["model"]
    wanted = spec.input
    fitting = f"{'padded' if wanted.pad else 'stretched'} to {wanted.size} px"
    mean, std = (",".join(f"{value:.4g}" for value in values) for values in (wanted.mean, wanted.std))
    lines = [
        f"The model is {folder}, with the id {result['model_id']}.",
        f"A photo is {wanted.resizing.described(wanted.size) if wanted.resizing else fitting}.",
        f"Its {wanted.channels.upper()} values from 0 to 1 are normalised with the mean {mean} and the std {std}.",
    ]
    for head in spec.heads:
        classes = first_few(head.classes, 3, "; ")
        lines.append(f"The head {head.name!r} is {head.kind}-label, with {len(head.classes):,} classes: {classes}.")
    lines.append(
        "To check that these settings are right, score the model on labelled photos: potstill evaluate "
        f"{shlex.quote(folder)} DATA"
    )
    print(*map(printable, lines), sep="\n")
