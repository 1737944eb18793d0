"""A model for Triton's Python backend that turns image files into pixels, as potstill does in training.

`potstill export --triton` copies this file, with the few modules that it imports, into the model repository.
"""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from potstill.data.decoding import decode_content
from potstill.errors import UnreadableImage
from potstill.spec import INPUT_NAME, InputSpec


class TritonPythonModel:
    """Triton looks for a class of this name."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Read the model's input from `config.pbtxt`."""
        config = json.loads(arguments["model_config"])
        self.image_name = config["input"][0]["name"]
        self.input = InputSpec.model_validate_json(config["parameters"]["input"]["string_value"])

    def execute(self, requests: list[Any]) -> list[Any]:
        """One response for each request. An unreadable image fails its own request only."""
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        wanted, pixels = self.input, []
        contents = triton.get_input_tensor_by_name(request, self.image_name).as_numpy().ravel()
        for position, content in enumerate(contents):
            try:
                pixels.append(decode_content(content, wanted.size, wanted.pad, wanted.white, wanted.resizing))
            except UnreadableImage as error:
                failure = triton.TritonError(f"image {position}: {error}", triton.TritonError.INVALID_ARG)
                return triton.InferenceResponse(error=failure)
        return triton.InferenceResponse([triton.Tensor(INPUT_NAME, np.stack(pixels))])
