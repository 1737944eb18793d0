"""Whether `bench` and `profile` tell the truth.

capped:    `bench` on a simulated device that computes 4,000 images a second, at each batch size and core count.
planted:   how often `profile --baseline` puts a layer that does its work twice on top, and how often it finds a change
           between a model and itself.
openvino:  the same with OpenVINO.
"""

import logging
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import onnx
from common import publish, run_parts
from onnx import helper, numpy_helper

import potstill
from potstill.benchmarks.bench import model_alone
from potstill.benchmarks.profile import compare, open_sides
from potstill.benchmarks.results import REAL_CHANGES
from potstill.benchmarks.rounds import measure
from potstill.benchmarks.subject import Subject
from potstill.export.tracing import export_fp32
from potstill.models.classifier import InferenceModel, build_classifier
from potstill.models.sources import fetch
from potstill.runtime.opening import RuntimeOptions
from potstill.runtime.runner import Runner, RuntimeConfig
from potstill.spec import Architecture, Head, ModelSpec, layer_of

CAP = 4000
BACKBONE, SIZE = "mobilenetv3_large_100.ra_in1k", 96
TRIES = 20


class CappedDevice(Runner):
    """Queues batches as a GPU does, and has as many callers."""

    def __init__(self, cores):
        self.setup = RuntimeConfig("simulated", "fp16", "cuda", cores)
        self.free_at, self.queueing = 0.0, threading.Lock()

    @property
    def callers(self):
        return self.setup.threads + 2

    def run(self, pixels, exclusive=False):
        with self.queueing:
            self.free_at = done = max(self.free_at, time.perf_counter()) + len(pixels) / CAP
        time.sleep(max(0, done - time.perf_counter()))
        return {}

    def trace(self, pixels, calls):
        raise NotImplementedError


def capped():
    sizes, rows = (1, 8, 32, 64), []
    for cores in (1, 2, 4, 8, 16):
        timings = [model_alone(CappedDevice(cores), np.zeros(1), size, 1.0) for size in sizes]
        rows.append([cores, *(f"{timing['images_per_second']['value']:,.0f}" for timing in timings)])
    publish(f"Images/s on a device capped at {CAP:,}", ["cores", *(f"batch {size}" for size in sizes)], rows)


def planted(backend="onnxruntime"):
    logging.getLogger("potstill").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        plain, slow = Path(scratch) / "plain.onnx", Path(scratch) / "slow.onnx"
        export(plain)

        def comparison(model):
            """What `profile` finds, without the time that it spends on the machine's peaks."""
            subjects = [Subject.open(model), Subject.open(plain)]
            sides = open_sides(subjects, RuntimeOptions(backend, None, "cpu", 1), None, None)
            measure(sides)
            return compare(*sides)

        layers = potstill.profile(plain, backend=backend, device="cpu", threads=1)["model"]["layers"]
        candidates = sorted(row["name"] for row in layers if row["precision"] and row["share"] >= 0.015)
        on_top = called_slower = false_alarms = 0
        for number, layer in enumerate(np.random.default_rng(0).choice(candidates, TRIES), 1):
            onnx.save(with_doubled_work(onnx.load(plain), layer), slow)
            changed, same = comparison(slow), comparison(plain)
            first = changed["layers"][0]
            on_top += first["name"] == layer
            called_slower += (first["name"], first["verdict"]) == (layer, "slower")
            rows = [same["call"], *same["steps"], *same["layers"], *same["operators"]]
            alarms = [row["name"] for row in rows if row["verdict"] in REAL_CHANGES]
            false_alarms += bool(alarms)
            print(
                f"{number}/{TRIES}: planted in {layer}; on top {first['name']}, {first['verdict']}; {alarms=}",
                flush=True,
            )
    header = ["planted layer on top", "and called slower", "a change against itself"]
    counts = [f"{count} of {TRIES}" for count in (on_top, called_slower, false_alarms)]
    publish(f"{BACKBONE} at {SIZE} px, {backend}, one thread", header, [counts])


def openvino():
    planted("openvino")


def export(path):
    heads = (Head(name="room", kind="single", classes=tuple("abcd")),)
    classifier = build_classifier(fetch(BACKBONE), Architecture(size=SIZE), heads)
    export_fp32(InferenceModel(classifier, heads), ModelSpec(input=classifier.backbone.input, heads=heads), path)


def with_doubled_work(model, layer):
    """The layer's convolution is split into two of the same size, whose results are added."""
    nodes = list(model.graph.node)
    at, first = next((at, n) for at, n in enumerate(nodes) if n.op_type == "Conv" and layer_of(n.name) == layer)
    weights = next(weight for weight in model.graph.initializer if weight.name == first.input[1])
    values = numpy_helper.to_array(weights)
    weights.CopyFrom(numpy_helper.from_array(0.75 * values, weights.name))
    model.graph.initializer.append(numpy_helper.from_array(0.25 * values, "second weights"))
    second = helper.make_node("Conv", [first.input[0], "second weights"], [f"{layer}/Second:0"], f"{layer}/Second")
    second.attribute.extend(first.attribute)
    total = helper.make_node("Add", [f"{layer}/First:0", second.output[0]], first.output, f"{layer}/Sum")
    first.output[0] = total.input[0]
    model.graph.ClearField("node")
    model.graph.node.extend([*nodes[: at + 1], second, total, *nodes[at + 1 :]])
    return model


if __name__ == "__main__":
    run_parts(__doc__, capped, planted, openvino)
