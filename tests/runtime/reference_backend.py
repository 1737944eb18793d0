"""A whole backend in one file: ONNX's own reference evaluator, which computes with NumPy."""

import time

from onnx.reference import ReferenceEvaluator

from potstill.runtime.runner import Runner, end_to_end


class ReferenceRunner(Runner):
    def __init__(self, path, setup, signature):
        self.setup = setup
        self.signature = signature
        self.evaluator = ReferenceEvaluator(str(path))

    def run(self, pixels, exclusive=False):
        outputs = self.evaluator.run(None, {self.signature.input.name: pixels})
        return dict(zip(self.evaluator.output_names, outputs, strict=True))

    def trace(self, pixels, calls):
        started = time.perf_counter()
        for _ in range(calls):
            self.run(pixels)
        seconds = time.perf_counter() - started
        return end_to_end([("model", "model", seconds)]), seconds


def open_file(path, setup, signature, max_batch):
    return ReferenceRunner(path, setup, signature)
