"""Model folders whose answers a test chooses: a linear layer on a photo's colours, written without training."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from potstill import machine
from potstill.artifact import SEEN_FILE, WEIGHTS_FILE, Artifact, Manifest, Parity, Variant, onnx_file, record_file
from potstill.config import ExportSettings
from potstill.data.photos import scan
from potstill.spec import METADATA_KEY, Architecture, Head, InputSpec, ModelSpec
from potstill.store import Store, make_key

SIZE = 9
UNTIMED = {"speed": {"max_slowdown": None}}


def detector(name):
    """Weights over a photo's pixels, and a bias, that are positive for what `support.photo` draws under this name."""
    weights, bias = np.zeros((SIZE, SIZE, 3)), 0
    if name == "blue or sky":
        weights[0] = 1
        weights[3:6] = -1 / 3
        return detector("blue")[0] + 1.6 * weights.ravel() / 27 / 10, 0
    if name in ("red", "green", "blue"):
        weights[3:6, :, ["red", "green", "blue"].index(name)] = 1
        weights[3:6] -= 1 / 3
    elif name in ("sky", "floor"):
        weights[0 if name == "sky" else -1], bias = (1, -200) if name == "sky" else (-1, 30)
    else:
        bias = {"always": 100, "never": -200}[name]
    return weights.ravel() / 27 / 10, bias / 10


def colour(*classes, name="colour", **fields):
    return Head(name=name, kind="single", classes=classes or ("blue", "green", "red"), **fields)


def tags(*classes, **fields):
    return Head(name="tags", kind="multi", classes=classes or ("floor", "sky"), **fields)


def graph(spec, acts_as):
    nodes = [helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT)]
    nodes.append(helper.make_node("Flatten", ["floats"], ["flat"]))
    constants, outputs = [], []
    for head in spec.heads:
        weights, biases = zip(*(detector(acts_as.get(name, name)) for name in head.classes), strict=True)
        for kind, values in (("weight", np.array(weights).T), ("bias", np.array(biases))):
            constants.append(numpy_helper.from_array(values.astype(np.float32), f"{head.name}.{kind}"))
        nodes.append(
            helper.make_node("Gemm", ["flat", constants[-2].name, constants[-1].name], [f"{head.name}.logits"])
        )
        nodes.append(helper.make_node("Sigmoid" if head.multi else "Softmax", [f"{head.name}.logits"], [head.name]))
        outputs.append(helper.make_tensor_value_info(head.name, TensorProto.FLOAT, ["batch", len(head.classes)]))
    pixels = helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["batch", SIZE, SIZE, 3])
    model = helper.make_model(
        helper.make_graph(nodes, "handmade", [pixels], outputs, constants),
        opset_imports=[helper.make_opsetid("", 20)],
        ir_version=10,
    )
    helper.set_model_props(model, {METADATA_KEY: spec.model_dump_json()})
    return model


def handmade(folder, *heads, acts_as=None, int8_acts_as=None, seen=(), group=None, parity=None):
    """`acts_as` gives a class another's detector. With `int8_acts_as`, an INT8 file that measured faster serves."""
    folder.mkdir()
    spec = ModelSpec(input=InputSpec(size=SIZE, mean=(0, 0, 0), std=(1, 1, 1)), heads=heads or (colour(),))
    recipe = {"data": {"group": group}, "export": ExportSettings(parity=parity or {}).model_dump()}
    manifest = Manifest(spec=spec, architecture=Architecture(), recipe=recipe, data_digest="", backbones=[], machine={})
    artifact = Artifact(folder, manifest)
    passed = Parity(images=999, max_score_difference=0, changed=0, changed_beyond_ties=0, heads={}, failures=[])
    files = {"fp32": acts_as or {}} | ({} if int8_acts_as is None else {"int8": int8_acts_as})
    for speed, (name, detectors) in enumerate(files.items(), 1):
        (model := graph(spec, detectors)).doc_string = name
        onnx.save(model, folder / onnx_file(name))
        artifact.register(onnx_file(name))
        artifact.write_arrays(record_file(name), {}, ids=np.array(["none"]))
        speeds = {f"onnxruntime on {machine.cpu_name()}": speed}
        facts = {"parity": {"val": passed}, "images_per_second": speeds, "machine": machine.describe()}
        manifest.variants[name] = Variant(precision=name, bytes=1, **facts)
    np.save(folder / SEEN_FILE, scan(list(seen), Store())[0].fingerprints)
    artifact.register(SEEN_FILE)
    artifact.write(WEIGHTS_FILE, make_key(folder).encode())
    artifact.save()
    return folder
