"""The counting and the statistics behind a profile. No test here depends on the machine's timing."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.reference
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy import stats

from potstill.benchmarks.attribution import FUSED_LAYER, Attribution
from potstill.benchmarks.breakdown import breakdown
from potstill.benchmarks.ceilings import measure_peaks
from potstill.benchmarks.comparison import changes
from potstill.benchmarks.flops import bytes_moved, read_nodes
from potstill.benchmarks.memory import memory_bandwidth
from potstill.benchmarks.peak import Chain, chain_model
from potstill.benchmarks.profile import compare
from potstill.benchmarks.results import REAL_CHANGES
from potstill.benchmarks.rounds import Side, Trace, measure
from potstill.runtime.runner import RuntimeConfig, end_to_end
from potstill.runtime.signature import inspect_file

CPU = RuntimeConfig("onnxruntime", "fp32", "cpu", 1)
TOKENS, WIDTH = 10, 16
LINEAR = 2 * TOKENS * WIDTH * WIDTH
ATTENTION = 4 * TOKENS * TOKENS * WIDTH


class Graph:
    """Builds an ONNX file whose nodes are named as an export's are."""

    def __init__(self, folder, *shape):
        self.path, self.shape, self.nodes, self.weights = folder / "model.onnx", shape, [], []

    def constant(self, values):
        self.weights.append(numpy_helper.from_array(np.asarray(values), f"constant/{len(self.weights)}"))
        return self.weights[-1].name

    def ones(self, *shape, dtype=np.float32):
        return self.constant(np.ones(shape, dtype))

    def add(self, layer, operator, *inputs, **attributes):
        name = f"{layer}/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [f"{name}:0"], name, **attributes))
        return f"{name}:0"

    def read(self, setup=CPU):
        source = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *self.shape])
        result = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "test", [source], [result], self.weights)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), self.path)
        return read_nodes(self.path, inspect_file(self.path)[0], setup)


@pytest.fixture
def block(tmp_path):
    """A transformer's block, in which only `fc` is quantised."""
    graph = Graph(tmp_path, TOKENS, WIDTH)
    tokens = graph.add("b.norm", "LayerNormalization", "x", graph.ones(WIDTH))
    tokens = graph.add("b.qkv", "MatMul", tokens, graph.ones(WIDTH, WIDTH))
    scores = graph.add("b.attn", "MatMul", tokens, graph.add("b.attn", "Transpose", tokens, perm=[0, 2, 1]))
    tokens = graph.add("b.attn", "MatMul", graph.add("b.attn", "Softmax", scores), tokens)
    tokens = graph.add("b.proj", "MatMul", graph.add("b.attn", "Identity", tokens), graph.ones(WIDTH, WIDTH))
    tokens = graph.add("b.act", "Relu", graph.add("b.scale", "Mul", tokens, graph.ones(WIDTH)))
    step = graph.ones()
    tokens = graph.add("b.act", "DequantizeLinear", graph.add("b.act", "QuantizeLinear", tokens, step), step)
    weights = graph.add("b.fc", "DequantizeLinear", graph.ones(WIDTH, WIDTH, dtype=np.int8), step)
    graph.add("b.fc", "MatMul", tokens, weights)
    return graph


def arithmetic(nodes):
    return [(node.layer, product.precision, product.flops) for node in nodes for product in node.products]


def traced(nodes, kernels, ms=None):
    """A trace of one call. A kernel is `operator name`."""
    pairs = [kernel.split(" ", 1) for kernel in kernels]
    found = end_to_end((name, operator, (ms or {}).get(name, 1) / 1e3) for operator, name in pairs)
    return Trace(found, 1, 1e3 * sum(kernel.seconds for kernel in found), Attribution(found, nodes))


def test_each_product_is_counted_in_its_own_precision(block):
    assert arithmetic(block.read()) == [
        ("b.qkv", "fp32", LINEAR),
        *[("b.attn", "fp32", ATTENTION / 2)] * 2,
        ("b.proj", "fp32", LINEAR),
        ("b.fc", "int8", LINEAR),
    ]
    assert arithmetic(block.read(RuntimeConfig("torch", "fp16", "cuda", 1)))[0] == ("b.qkv", "fp16", LINEAR)


def test_a_layer_moves_its_weights_once_and_its_activations_for_each_image(block):
    nodes = block.read()
    moved = bytes_moved(nodes, {node: node.layer for node in nodes}, batch_size=3)
    values = 3 * TOKENS * WIDTH
    assert moved["b.qkv"] == 4 * (WIDTH * WIDTH + 2 * values)
    assert moved["b.attn"] == 4 * 2 * values
    assert moved["b.fc"] == WIDTH * WIDTH + values + 4 * values


def test_a_runtimes_own_fused_operators_are_counted(tmp_path):
    graph, fused = Graph(tmp_path, TOKENS, WIDTH), {"domain": "com.microsoft"}
    tokens = graph.add(
        "attn", "Attention", "x", graph.ones(WIDTH, 3 * WIDTH), graph.ones(3 * WIDTH), num_heads=2, **fused
    )
    tokens = graph.add("norm", "SkipLayerNormalization", tokens, "x", graph.ones(WIDTH), **fused)
    tokens = graph.add("mixed", "MultiHeadAttention", tokens, tokens, tokens, num_heads=2, **fused)
    step, weights = graph.ones(), graph.ones(WIDTH, WIDTH, dtype=np.int8)
    tokens = graph.add("fc1", "QuantizeLinear", tokens, step)
    tokens = graph.add("fc1", "MatMulIntegerToFloat", tokens, weights, step, step, **fused)
    graph.add("fc2", "MatMul", graph.add("act", "QuickGelu", tokens, **fused), graph.ones(WIDTH, WIDTH))
    assert arithmetic(graph.read()) == [
        ("attn", "fp32", 3 * LINEAR),
        ("attn", "fp32", ATTENTION),
        ("mixed", "fp32", ATTENTION),
        ("fc1", "int8", LINEAR),
        ("fc2", "fp32", LINEAR),
    ]


@pytest.mark.parametrize(
    "settings",
    [{}, {"pads": [3, 0, 1, 2]}, {"auto_pad": "SAME_UPPER", "strides": [2, 1]}, {"pads": [4] * 4, "dilations": [2, 2]}],
)
def test_a_convolution_needs_only_the_multiplications_that_miss_its_padding(tmp_path, settings):
    graph = Graph(tmp_path, 2, 6, 7)
    graph.add("conv", "Conv", "x", graph.ones(3, 2, 5, 5), **settings)
    ((product,),) = (node.products for node in graph.read())
    # With ones everywhere, each output is the number of multiplications that fell on the image.
    (counts,) = onnx.reference.ReferenceEvaluator(str(graph.path)).run(None, {"x": np.ones((1, 2, 6, 7), np.float32)})
    assert (product.flops, product.needed_flops) == (2 * counts.size * 50, pytest.approx(2 * counts.sum()))


NAMED_AFTER_THE_LAST_NODE = {
    "MVN MVN_9443": "b.norm",
    "Add b.norm/LayerNormalization_0": "b.norm",
    "FullyConnected b.qkv/MatMul_1/WithoutBiases": "b.qkv",
    "Subgraph b.attn/Identity_6": "b.attn",
    "FullyConnected b.act/Relu_9:0_nchwc": "b.proj",
    "Reorder Reorder_17": "b.fc",
    "FullyConnected b.fc/MatMul_13": "b.fc",
}
NAMELESS = {
    "layer __myl_CastMeanSubMul_myl0_1": "b.norm",
    "layer b_qkv/MatMul_1_myl0_2": "b.qkv",
    "layer _gemm_mha_v2_myl0_3": "b.attn",
    "layer __myl_FcAddMul_myl0_4": "b.proj",
    "layer __myl_MaxRounCast_myl0_5": "b.act",
    "layer __myl_Fc_myl0_6": "b.fc",
}


@pytest.mark.parametrize("expected", [NAMED_AFTER_THE_LAST_NODE, NAMELESS])
def test_renamed_and_nameless_kernels_go_to_their_layers(block, expected):
    nodes = block.read()
    found = traced(nodes, expected).attribution
    assert [found.of_kernel[kernel.split()[1]] for kernel in expected] == list(expected.values())
    assert all(found.of_node[node] == node.layer for node in nodes)


@pytest.mark.parametrize(
    ("kernels", "layers"),
    [
        (
            ["layer b.qkv/MatMul_1 + b.proj/MatMul_7", "layer _gemm_mha_v2", "layer b.fc/MatMul_13"],
            "qkv attn attn qkv fc",
        ),
        (["layer {ForeignNode[b.norm/LayerNormalization_0...b.fc/MatMul_13]}"], "attn attn attn attn attn"),
        (["layer b.qkv/MatMul_1", "layer _gemm_mha_v2", "layer __myl_FcFc"], "qkv attn attn fused fused"),
        (["aten::mm b.qkv/aten::mm", "aten::mm b/aten::mm", "aten::mm b.fc/aten::mm"], "qkv b b b fc"),
    ],
)
def test_the_arithmetic_of_fused_layers_is_counted_where_their_time_is(block, kernels, layers):
    nodes = block.read()
    found = traced(nodes, kernels).attribution
    owners = [found.of_node[node] for node in nodes if node.flops]
    assert set(owners) == set(found.of_kernel.values())
    expected = layers.split()
    assert [owners.index(owner) for owner in owners] == [expected.index(layer) for layer in expected]
    assert (FUSED_LAYER in owners) == ("fused" in expected)


def test_each_layer_is_held_to_the_peak_of_its_precision_and_none_is_clipped(block, monkeypatch):
    peaks = {"fp32": 1e3 * LINEAR, "int8": 4e3 * LINEAR}  # One linear layer in 1 ms, and in 0.25 ms.
    monkeypatch.setattr("potstill.benchmarks.ceilings.peak_flops", lambda setup: peaks[setup.precision])
    nodes = block.read()

    def profiled(projection_ms):
        ms = {"b_qkv/MatMul_1_myl0_2": 2, "_gemm_mha_v2_myl0_3": 5, "__myl_FcAddMul_myl0_4": projection_ms}
        side = Side(SimpleNamespace(setup=CPU), np.zeros(1), nodes, call_ms=[14], traces=[traced(nodes, NAMELESS, ms)])
        result = breakdown(side, measure_peaks([side])[0], bandwidth=1e9)
        return result, {row["name"]: row["share_of_peak"] for row in result["layers"]}

    result, shares = profiled(4)
    assert shares == {"b.norm": 0, "b.qkv": 0.5, "b.attn": 0.25, "b.proj": 0.25, "b.act": 0, "b.fc": 0.25}
    assert result["share_of_peak"] == (1 + 1.25 + 1 + 0.25) / 14
    limits = {row["name"]: (row["limited_by"], row["roofline_ms"]) for row in result["layers"]}
    assert limits["b.qkv"] == ("arithmetic", pytest.approx(1))
    assert limits["b.norm"] == ("memory", pytest.approx(4 * (2 * TOKENS + 1) * WIDTH / 1e6))

    result, shares = profiled(0.96)
    assert (result["peaks"]["fp32"]["layer"], shares["b.qkv"]) == ("b.proj", 0.48)
    result, shares = profiled(0.5)
    assert (result["peaks"]["fp32"]["layer"], shares["b.qkv"], shares["b.proj"]) == (None, 0.5, None)


@pytest.mark.parametrize("as_convolutions", [False, True])
@pytest.mark.parametrize(("precision", "for_gpu"), [("fp32", False), ("fp16", True), ("int8", False), ("int8", True)])
def test_a_peak_is_measured_on_the_products_that_it_counts(tmp_path, precision, for_gpu, as_convolutions):
    chain = Chain(48, 32, as_convolutions)
    onnx.save(chain_model(chain, precision, for_gpu), path := tmp_path / "chain.onnx")
    onnx.checker.check_model(path, full_check=True)
    products = arithmetic(read_nodes(path, inspect_file(path)[0], CPU))
    assert [product[1:] for product in products[:8]] == [(precision, chain.flops)] * 8
    assert all(flops <= chain.flops / chain.width for *_, flops in products[8:])


def test_a_gpus_bandwidth_counts_reads_and_writes_and_frees_its_memory(simulated_cuda, monkeypatch):
    monkeypatch.setattr("cuda.bindings.runtime", simulated_cuda)
    monkeypatch.setattr("potstill.benchmarks.memory._GPU_COPY_BYTES", 1000)
    # Each copy that has been carried out takes a second.
    clock = SimpleNamespace(perf_counter=lambda: sum(simulated_cuda.done))
    monkeypatch.setattr("potstill.runtime.timing.time", clock)
    assert memory_bandwidth(replace(CPU, device="cuda")) == 2000
    assert not simulated_cuda.memory


def noisy_rounds(random, layer_ms, rounds=14):
    """The whole machine drifts from round to round, and now and then a layer is interrupted."""
    times = layer_ms * random.lognormal(0, 0.04, (rounds, 1)) * random.lognormal(0, 0.05, (rounds, len(layer_ms)))
    times += 4 * (random.random(times.shape) < 0.01)
    return [{f"layer{at}": ms for at, ms in enumerate(row)} for row in times]


def test_a_planted_slow_layer_tops_the_comparison_and_a_model_against_itself_is_noise():
    random, on_top, false_alarms = np.random.default_rng(0), 0, 0
    layer_ms = random.lognormal(-2, 1, 150)
    for planted in random.choice(np.flatnonzero(layer_ms > 0.01 * layer_ms.sum()), 20):
        slow = layer_ms * np.where(np.arange(150) == planted, 2, 1)
        first = changes(noisy_rounds(random, slow), noisy_rounds(random, layer_ms))[0]
        if (first["name"], first["verdict"]) == (f"layer{planted}", "slower"):
            on_top += 1
            assert first["ratio"]["low"] < 2 < first["ratio"]["high"]
            assert first["difference_ms"]["low"] < layer_ms[planted] < first["difference_ms"]["high"]
        same = changes(noisy_rounds(random, layer_ms), noisy_rounds(random, layer_ms))
        false_alarms += any(row["verdict"] in REAL_CHANGES for row in same)
    assert on_top >= 19
    assert false_alarms <= 1


def test_a_differences_interval_agrees_with_scipy():
    new, old = np.random.default_rng(0).lognormal(size=(2, 15))
    (row,) = changes(*([{"call": ms} for ms in side] for side in (new, old)))
    low, high = stats.mstats.trimmed_mean_ci(new - old, limits=(0.2, 0.2))
    assert row["difference_ms"]["value"] == pytest.approx((low + high) / 2)
    # SciPy takes another form of the same standard error, which is slightly smaller.
    assert 1 <= (row["difference_ms"]["high"] - row["difference_ms"]["low"]) / (high - low) < 1.05


def test_both_models_layers_are_listed_with_the_largest_change_first():
    new = {"same": 50, "quicker": 1, "new": 2, "tiny": 0.02, "barely": 10.2}
    old = {"same": 50, "quicker": 4, "old": 1, "tiny": 0.01, "barely": 10, "fused away": 0.5}
    rows = changes([new] * 9, [old] * 9, in_both={"fused away"})
    assert [(row["name"], row["verdict"]) for row in rows] == [
        ("quicker", "faster"),
        ("new", "added"),
        ("old", "removed"),
        ("fused away", "faster"),
        ("barely", "noise"),
        ("tiny", "negligible"),
        ("same", "noise"),
    ]


def test_models_take_turns_so_that_a_machine_which_slows_down_shows_no_change(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("potstill.runtime.timing.time", clock)

    def run(pixels, exclusive=False):
        clock.now += (seconds := 0.002 * len(pixels) * (1 + clock.now))
        return seconds

    def trace(pixels, calls):
        times = [run(pixels) for _ in range(calls)]
        return end_to_end(("all", "all", seconds) for seconds in times), sum(times)

    runner = SimpleNamespace(setup=CPU, callers=1, run=run, trace=trace)
    sides = [Side(runner, np.zeros(batch_size), []) for batch_size in (1, 2)]
    measure(sides)
    comparison = compare(*sides)
    assert sides[0].traces[-1].ms > 1.5 * sides[0].traces[0].ms
    assert {row["verdict"] for row in (comparison["call"], *comparison["layers"], *comparison["steps"])} == {"noise"}
