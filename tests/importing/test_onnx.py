import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from scipy.special import expit, softmax

import potstill
from potstill.artifact import Artifact
from potstill.export.drawn_images import draw_images
from potstill.spec import Resizing
from tests.handmade import UNTIMED, handmade
from tests.importing.foreign import CLASSES, GIVEN, MEAN, SIZE, STD, foreign, logits
from tests.support import photo

PIXELS = draw_images(7, SIZE)
LOGITS = logits(PIXELS)
BINARY = np.hstack([1 - expit(LOGITS[:, :1]), expit(LOGITS[:, :1])])
FLAGS = ["--classes", ",".join(CLASSES), "--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD))]


def imported(tmp_path, options=GIVEN, **kind):
    potstill.import_model(foreign(tmp_path / "theirs.onnx", **kind), tmp_path / "model", **options)
    return potstill.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ({}, GIVEN, softmax(LOGITS, axis=1)),
        ({"ending": "Softmax", "opset": 11}, GIVEN, softmax(LOGITS, axis=1)),
        ({"ending": "LogSoftmax", "channels_last": True, "opset": 21}, GIVEN, softmax(LOGITS, axis=1)),
        ({"batch": 1}, GIVEN, softmax(LOGITS, axis=1)),
        ({"batch": 5, "channels_last": True}, GIVEN, softmax(LOGITS, axis=1)),
        ({"size": "side"}, GIVEN | {"size": SIZE}, softmax(LOGITS, axis=1)),
        ({"uint8": True, "channels_last": True}, {"classes": CLASSES}, softmax(LOGITS, axis=1)),
        ({}, GIVEN | {"mean": 255 * np.array(MEAN), "std": 255 * np.array(STD)}, softmax(LOGITS, axis=1)),
        ({}, GIVEN | {"bgr": True}, softmax(logits(PIXELS[..., ::-1]), axis=1)),
        ({"ending": "Sigmoid"}, GIVEN, expit(LOGITS)),
        ({}, GIVEN | {"multi_label": True}, expit(LOGITS)),
        ({"width": 1}, GIVEN | {"classes": "other,red"}, BINARY),
        ({"width": 1, "ending": "Sigmoid"}, GIVEN | {"classes": "other,red"}, BINARY),
    ],
)
def test_each_kind_of_file_keeps_its_scores(tmp_path, kind, options, expected):
    model = imported(tmp_path, options, **kind)
    for count in (1, 7):
        np.testing.assert_allclose(model.runner.run(PIXELS[:count])["label"], expected[:count], atol=1e-5)
    assert model.spec.heads[0].multi == (not np.allclose(expected.sum(axis=1), 1))


def test_a_transformers_fixed_batch_is_followed_through_its_reshapes(tmp_path):
    """With a class token, and with the tokens first, as in PyTorch's `MultiheadAttention`."""
    random = np.random.default_rng(0)
    constants = {
        "patches": [1, 12, 4],
        "token": np.float32(random.normal(size=(1, 1, 4))),
        "rows": [13, 4],
        "mix": np.float32(random.normal(size=(4, 4))),
        "heads": [13, 2, 2],
        "tokens": [13, 1, 4],
        "first": 0,
    }
    steps = [
        ("Reshape", ["image", "patches"], {}),
        ("Concat", ["token", "0"], {"axis": 1}),
        ("Transpose", ["1"], {"perm": [1, 0, 2]}),
        ("Reshape", ["2", "rows"], {}),
        ("MatMul", ["3", "mix"], {}),
        ("Reshape", ["4", "heads"], {}),
        ("Softmax", ["5"], {"axis": 0}),
        ("Reshape", ["6", "tokens"], {}),
        ("Gather", ["7", "first"], {}),
    ]
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, [str(at)], **more) for at, (operator, inputs, more) in enumerate(steps)],
        "attention",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 4, 4])],
        [helper.make_tensor_value_info("8", TensorProto.FLOAT, [1, 4])],
        [numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path / "a.onnx")
    result = potstill.import_model(tmp_path / "a.onnx", tmp_path / "model", classes="a,b,c,d", mean=0.5, std=0.5)
    assert result["parity"]["max_score_difference"] < 1e-6
    runner, pixels = potstill.load(tmp_path / "model").runner, draw_images(5, 4)
    alone = np.vstack([runner.run(image[None])["label"] for image in pixels])
    np.testing.assert_allclose(runner.run(pixels)["label"], alone, atol=1e-6)
    assert alone.std(axis=0).min() > 1e-3


@pytest.mark.parametrize("shape", [(96, 72), (43, 90), (20, 20)])
def test_resize_then_crop_gives_torchvisions_pixels(tmp_path, shape):
    from torchvision.transforms import CenterCrop, Resize

    model, image = imported(tmp_path, GIVEN | {"resize_to": 19, "filter": "bicubic"}), photo(1, size=shape)
    expected = CenterCrop(SIZE)(Resize(19, Image.Resampling.BICUBIC)(image))
    np.testing.assert_array_equal(model.pixels(image), expected)


def test_what_the_files_state_is_read(tmp_path):
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": SIZE}, "crop_pct": 0.8}
    processor |= {"do_normalize": True, "image_mean": MEAN, "image_std": STD, "resample": 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    model = imported(tmp_path, {}, size="side", names="{0: 'crane', 1: 'hen', 2: 'Crane'}")
    assert model.spec.heads[0].classes == ("crane (0)", "hen", "Crane (2)")
    assert model.spec.input.resizing == Resizing(side=20, keep_aspect=True, filter="bicubic", rounding="down")
    np.testing.assert_allclose(model.runner.run(PIXELS)["label"], softmax(LOGITS, axis=1), atol=1e-5)


def test_potstills_own_file_needs_no_options(tmp_path):
    original = handmade(tmp_path / "original")
    potstill.import_model(original / "model.fp32.onnx", tmp_path / "model")
    images = [photo(1, "green"), photo(2, "blue")]
    assert potstill.load(tmp_path / "model").predict(images) == potstill.load(original).predict(images)


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ({}, FLAGS[:2], "does not say how its pixels are normalised"),
        ({}, FLAGS[2:], "Give their 3 names"),
        ({}, [*FLAGS[2:], "--classes", "a,b"], "gives 3 scores for an image, but there are 2 class names"),
        ({}, [*FLAGS[2:], "--classes", "a,b,A"], "Two classes are called 'a'"),
        ({}, [*FLAGS[:4], "--std", "1,0,1"], "std.1"),
        ({}, [*FLAGS, "--size", "32"], "takes only images of 16 px"),
        ({}, [*FLAGS, "--resize-to", "8"], "less than the 16 px"),
        ({}, [*FLAGS, "--scores", "probabilities"], "they are not probabilities"),
        ({}, [*FLAGS, "--output", "logits"], "no output of scores called 'logits'"),
        ({}, [*FLAGS, "--head", "path"], "the name is taken"),
        ({"size": "side"}, FLAGS, "--size"),
        ({"uint8": True}, FLAGS, "Leave out --mean and --std"),
    ],
)
def test_what_cannot_be_known_is_asked_for_and_nothing_is_written(tmp_path, cli, kind, flags, message):
    result = cli("import", foreign(tmp_path / "theirs.onnx", **kind), "--out", tmp_path / "model", *flags)
    assert (result.code, message in result.err) == (2, True), result.err
    assert [path.name for path in tmp_path.iterdir()] == ["theirs.onnx"]


@pytest.mark.parametrize(
    ("name", "content"), [("a.onnx", b"not a model"), ("a.onnx", b""), ("a.onnx", None), ("weights.pth", b"\x80")]
)
def test_other_files_are_refused_by_name(tmp_path, cli, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    result = cli("import", tmp_path / name, "--out", tmp_path / "model", *FLAGS)
    assert (result.code, name in result.err) == (2, True), result.err


def test_only_an_unchanged_import_is_replaced(tmp_path, cli):
    (tmp_path / "model").mkdir()
    command = ["import", foreign(tmp_path / "theirs.onnx"), "--out", tmp_path / "model", *FLAGS]
    assert cli(*command).code == cli(*command, "--head", "colour").code == 0
    (tmp_path / "model" / "notes.txt").write_text("mine")
    assert cli(*command).code == 2
    assert Artifact.open(tmp_path / "model").manifest.spec.heads[0].name == "colour"
    assert str(tmp_path) not in (tmp_path / "model" / "potstill.json").read_text()


def test_every_command_takes_an_imported_model(tmp_path, table, cli):
    imported(tmp_path, GIVEN | {"head": "colour", "resize_to": 18}, batch=1)
    model, photos = tmp_path / "model", table.parent / "images"
    assert "--unlabelled" in cli("export", model).err
    assert "was imported" in cli("predict", model, photos, "--backend", "torch").err
    exported = potstill.export_model(model, ["fp16", "int8"], unlabelled=[photos])
    assert list(exported["variants"]) == ["fp32", "fp16", "int8", "int8-tensorrt"]
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(model / "model.int8.onnx").graph.node}
    assert "central 16 px" in (model / "README.md").read_text()

    evaluated = potstill.evaluate(model, table, report=tmp_path / "report.html")
    assert evaluated["heads"]["colour"]["value"] == 1
    assert "not known which images it has seen" in evaluated["notes"][0]
    in_int8 = {"precision": "int8", "device": "cpu"}
    assert potstill.gate(model, table, baseline=model, policy=UNTIMED, **in_int8)["verdict"] == "pass"
    potstill.import_model(tmp_path / "theirs.onnx", tmp_path / "wrong", **GIVEN, head="colour", bgr=True)
    assert potstill.gate(tmp_path / "wrong", table, baseline=model, policy=UNTIMED)["verdict"] == "fail"


def test_an_onnx_file_is_imported_without_pytorch(tmp_path):
    arguments = f"{str(foreign(tmp_path / 'theirs.onnx', batch=1))!r}, {str(tmp_path / 'model')!r}, **{GIVEN}"
    code = f"import potstill, sys; potstill.import_model({arguments}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_an_imported_model_is_timed_and_profiled_from_files(tmp_path, table, cli):
    imported(tmp_path, GIVEN | {"resize_to": 18})
    for command in (["bench", "--seconds", "0.05"], ["profile"]):
        done = cli(*command, tmp_path / "model", "--images", table.parent / "images")
        assert done.code == 0, done.err
    assert "heads" in done.out
