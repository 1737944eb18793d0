"""What an ONNX file's metadata, and the transformers files beside it, say of its classes and its input."""

import ast
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from potstill.errors import BadInput, first_line
from potstill.importing.description import Stated, real_names
from potstill.progress import say
from potstill.spec import Resizing

_CLASS_KEYS = ("names", "classes", "labels", "id2label")
# The image processors in whose files each key means just what it says. Others compute with those keys.
_PLAIN_PROCESSORS = ("ViT", "Siglip", "Beit", "DeiT", "Bit", "CLIP", "MobileNetV", "MobileViT", "ConvNext")
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CONVNEXT_STRETCHES_FROM = 384


def stated_by_onnx(path: Path, model: onnx.ModelProto) -> Stated:
    """What can be read without PyTorch. Optimum puts `config.json` beside its exports, or one folder up."""
    values: dict[str, Any] = {}
    folder = path.parent.parent if path.parent.name == "onnx" else path.parent
    for name, read in (("config.json", _from_config), ("preprocessor_config.json", _from_processor)):
        if (file := folder / name).is_file():
            try:
                found = read(json.loads(file.read_bytes()))
                Stated(**found)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise BadInput(f"{file} cannot be read ({first_line(error)}). Correct it, or move it away.") from error
            if found:
                say(f"  Reading {file}")
            values |= found
    for entry in model.metadata_props:
        if entry.key in _CLASS_KEYS:
            # Metadata is free text, so whatever is no list of names is someone else's business.
            with suppress(ValueError, SyntaxError, LookupError, TypeError):
                values["classes"] = real_names(_in_order(ast.literal_eval(entry.value)))
    return Stated(**values)


def _in_order(names: Any) -> list[str]:
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    if not isinstance(names, list | tuple):
        raise TypeError("the class names are not a list")
    return [str(name) for name in names]


def _from_config(config: dict[str, Any]) -> dict[str, Any]:
    if "id2label" not in config:
        return {}
    is_multi = config.get("problem_type") == "multi_label_classification"
    return {"classes": real_names(_in_order(config["id2label"])), "multi_label": is_multi}


def _from_processor(config: dict[str, Any]) -> dict[str, Any]:
    kind = config.get("image_processor_type") or config.get("feature_extractor_type", "")
    if not kind.startswith(_PLAIN_PROCESSORS) or "resample" not in config:
        return {}
    mean, std = np.zeros(3), np.ones(3)
    if config.get("do_normalize"):
        mean, std = mean + config["image_mean"], std * config["image_std"]
    scale = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    colours = {"mean": tuple(mean / scale), "std": tuple(std / scale), "bgr": bool(config.get("do_flip_channel_order"))}
    if not isinstance(config["size"], dict):
        # In old files, each processor has its own meaning for a bare number.
        key = "height" if kind.startswith(("ViT", "Beit", "DeiT")) else "shortest_edge"
        config = config | {"size": {key: config["size"]}}
    keep_aspect = bool(config["size"].get("shortest_edge"))
    size = side = config["size"]["shortest_edge" if keep_aspect else "height"]
    if kind.startswith("ConvNext"):
        keep_aspect = size < _CONVNEXT_STRETCHES_FROM
        side = int(size / config["crop_pct"]) if keep_aspect else size
    elif config.get("do_center_crop"):
        size = config["crop_size"]["height"] if isinstance(config["crop_size"], dict) else config["crop_size"]
    resizing = {"side": side, "keep_aspect": keep_aspect, "filter": _FILTERS[config["resample"]], "rounding": "down"}
    return colours | {"size": size, "resizing": Resizing.model_validate(resizing)}
