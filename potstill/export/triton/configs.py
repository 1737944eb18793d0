"""The `config.pbtxt` of the decoder, the network and the ensemble that joins them."""

import json
from collections.abc import Iterator, Mapping
from enum import StrEnum, auto
from typing import Any

from potstill.runtime.opening import MAX_BATCH
from potstill.runtime.runner import RuntimeConfig
from potstill.spec import INPUT_NAME, METADATA_KEY, ModelSpec

IMAGE_NAME = "image"
_DECODERS = 4
"""Each is a process that keeps one core busy."""

Config = dict[str, Any]


class _Constant(StrEnum):
    """Protobuf's text format writes these without quotes."""

    TYPE_STRING = auto()
    TYPE_UINT8 = auto()
    TYPE_FP32 = auto()
    KIND_AUTO = auto()
    KIND_CPU = auto()
    KIND_GPU = auto()


def decoder_name(name: str) -> str:
    """The name of an ensemble's first step."""
    return f"{name}_decoder"


def network_name(name: str) -> str:
    """The name of an ensemble's second step."""
    return f"{name}_network"


def labels_file(position: int) -> str:
    """The file with the classes of the head at this position."""
    return f"labels_{position}.txt"


def decoder_config(name: str, spec: ModelSpec) -> Config:
    """From a file's bytes to pixels, in Triton's Python backend."""
    return {
        "name": decoder_name(name),
        "backend": "python",
        "max_batch_size": MAX_BATCH,
        "input": [_image()],
        "output": [_pixels(spec)],
        "instance_group": [{"kind": _Constant.KIND_CPU, "count": _DECODERS}],
        "parameters": _parameters({"input": spec.input.model_dump_json()}),
    }


def network_config(name: str, spec: ModelSpec, setup: RuntimeConfig, profiles: int = 0) -> Config:
    """From pixels to the model's outputs. `profiles` is how many optimisation profiles a TensorRT engine has."""
    # On any other device, the FP16 and INT8 files would be slower than FP32 without a word.
    kinds = {"fp32": _Constant.KIND_AUTO, "fp16": _Constant.KIND_GPU, "int8": _Constant.KIND_CPU}
    kind = _Constant.KIND_GPU if setup.row.builds_engine else kinds[setup.precision]
    return {
        "name": network_name(name),
        "backend": setup.backend,
        "max_batch_size": MAX_BATCH,
        "input": [_pixels(spec)],
        "output": _outputs(spec, with_labels=True),
        "dynamic_batching": {},
        "instance_group": [{"kind": kind, "profile": [str(number) for number in range(profiles)]}],
    }


def ensemble_config(name: str, spec: ModelSpec) -> Config:
    """From a file's bytes to the model's outputs."""
    steps = [
        _step(decoder_name(name), {IMAGE_NAME: IMAGE_NAME}, {INPUT_NAME: INPUT_NAME}),
        _step(network_name(name), {INPUT_NAME: INPUT_NAME}, {output: output for output in spec.outputs}),
    ]
    return {
        "name": name,
        "platform": "ensemble",
        "max_batch_size": MAX_BATCH,
        "input": [_image()],
        "output": _outputs(spec),
        "ensemble_scheduling": {"step": steps},
        "parameters": _parameters({METADATA_KEY: spec.model_dump_json()}),
    }


def as_pbtxt(config: Config) -> str:
    """A config in protobuf's text format."""
    return "".join(f"{line}\n" for line in _lines(config))


def _lines(message: Config) -> Iterator[str]:
    for key, values in message.items():
        if key == "dims":
            yield f"{key}: {values}"
            continue
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                yield from (f"{key} {{", *(f"  {line}" for line in _lines(value)), "}")
            else:
                yield f"{key}: {value.name if isinstance(value, _Constant) else json.dumps(value, ensure_ascii=False)}"


def _image() -> Config:
    return {"name": IMAGE_NAME, "data_type": _Constant.TYPE_STRING, "dims": [1]}


def _pixels(spec: ModelSpec) -> Config:
    return {"name": INPUT_NAME, "data_type": _Constant.TYPE_UINT8, "dims": [spec.input.size, spec.input.size, 3]}


def _outputs(spec: ModelSpec, with_labels: bool = False) -> list[Config]:
    outputs: list[Config] = [
        {"name": name, "data_type": _Constant.TYPE_FP32, "dims": [width]} for name, width in spec.outputs.items()
    ]
    for position in range(len(spec.heads)) if with_labels else ():
        outputs[position]["label_filename"] = labels_file(position)
    return outputs


def _step(model: str, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> Config:
    return {"model_name": model, "model_version": -1, "input_map": _entries(inputs), "output_map": _entries(outputs)}


def _parameters(values: Mapping[str, str]) -> list[Config]:
    return _entries({key: {"string_value": value} for key, value in values.items()})


def _entries(values: Mapping[str, Any]) -> list[Config]:
    return [{"key": key, "value": value} for key, value in values.items()]
