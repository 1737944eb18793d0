import json
import threading
import time

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.flop_counter import FlopCounterMode

import potstill
from potstill.artifact import Artifact
from potstill.benchmarks.bench import best_batch_size, model_alone, with_varying_batches
from potstill.benchmarks.breakdown import layer_work, step_times
from potstill.benchmarks.flops import read_nodes
from potstill.benchmarks.rounds import Side, measure
from potstill.benchmarks.subject import Subject
from potstill.export.tracing import export_fp32
from potstill.models.classifier import load_inference_model
from potstill.runtime.runner import RuntimeConfig, end_to_end
from potstill.runtime.timing import median_throughputs, quantile_interval, values_needed


class CappedDevice:
    """Computes one batch at a time, at 4,000 images a second on a clock of its own."""

    batch_size = 32

    def __init__(self, monkeypatch, callers):
        self.callers, self.now, self.busy = callers, 0.0, threading.Lock()
        monkeypatch.setattr("potstill.runtime.timing.time", self)

    def perf_counter(self):
        return self.now

    def run(self, pixels, exclusive=False):
        with self.busy:
            time.sleep(0)  # So that the other callers queue up.
            self.now += len(pixels) / 4000


@pytest.mark.parametrize("callers", [1, 6, 18])
@pytest.mark.parametrize("batch_size", [1, 32, 256])
def test_callers_that_queue_for_a_device_get_its_throughput_and_no_more(monkeypatch, callers, batch_size):
    device, pixels = CappedDevice(monkeypatch, callers), np.zeros(1)
    assert model_alone(device, pixels, batch_size, 0.05)["images_per_second"]["value"] == pytest.approx(4000)
    assert median_throughputs({"": device}, pixels, 1, batch_size)[""] == pytest.approx(4000)


@pytest.mark.parametrize(
    ("batch_size", "supported"), [(4, ["p50", "p95", "p99"]), (20, ["p50", "p95"]), (400, ["p50"])]
)
def test_bench_gives_only_the_percentiles_that_its_calls_support(monkeypatch, batch_size, supported):
    timing = model_alone(CappedDevice(monkeypatch, 1), np.zeros(1), batch_size, 0.1)
    assert list(timing["latency_ms"]) == ["p50", "p95", "p99"]
    assert [name for name, latency in timing["latency_ms"].items() if latency] == supported


@pytest.mark.parametrize(("limit", "best"), [(5, None), (15, 4), (100, 64), (1000, 256)])
def test_the_best_batch_size_is_the_fastest_within_the_latency_limit(monkeypatch, limit, best):
    device = CappedDevice(monkeypatch, 1)
    device.run = lambda pixels, exclusive=False: setattr(device, "now", device.now + 0.01 + len(pixels) / 1000)
    timings = [model_alone(device, np.zeros(1), size, 0.1, limit) for size in (1, 4, 16, 64, 256)]
    assert best_batch_size(timings, limit) == best


@pytest.mark.parametrize("planning_seconds", [0, 0.004])
def test_varying_batches_show_what_a_change_of_size_costs(monkeypatch, planning_seconds):
    device, sizes = CappedDevice(monkeypatch, 1), [0]

    def run(pixels, exclusive=False):
        device.now += 0.001 + (planning_seconds if len(pixels) != sizes[-1] else 0)
        sizes.append(len(pixels))

    device.run = run
    timing = with_varying_batches(device, np.zeros(1), 32, 0.1)
    assert timing["slowdown"]["value"] == pytest.approx(1 + 1000 * planning_seconds)
    assert (min(sizes[1:]), max(sizes)) == (1, 32)


def test_a_sweep_stops_at_the_first_size_beyond_the_limit(trained, cli):
    options = ["--device", "cpu", "--seconds", 0.01, "--varying-batches", "--max-latency-ms"]
    shown = cli("bench", trained.model, *options, 1e-6).out
    assert "No batch size has a p95 latency within" in shown
    assert ("batch 1 " in shown, "batch 2 " in shown, "varying, 1 to 2" in shown) == (True, False, True)
    assert "the best batch size is 2" in cli("bench", trained.model, *options, 1e4, "--batch-size", 2).out
    assert "above 0" in cli("bench", trained.model, *options, "nan").err


@pytest.mark.parametrize("quantile", [0.5, 0.95, 0.99])
def test_the_values_needed_are_the_fewest_for_which_scipy_has_an_interval(quantile):
    def is_bounded(count):
        return np.isfinite(stats.quantile_test(np.arange(count), p=quantile).confidence_interval(0.95)).all()

    assert is_bounded(values_needed(quantile))
    assert not is_bounded(values_needed(quantile) - 1)


@pytest.mark.parametrize(("count", "quantile"), [(12, 0.5), (100, 0.5), (400, 0.95)])
def test_a_quantiles_interval_agrees_with_scipy(count, quantile):
    values = np.random.default_rng(0).lognormal(size=count)
    assert quantile_interval(values, quantile)[1:] == tuple(
        stats.quantile_test(values, p=quantile).confidence_interval(0.95)
    )


def test_bench_covers_each_backend_and_batch_size(trained, table, cli):
    options = [
        "--backend",
        "onnxruntime",
        "--backend",
        "torch",
        "--device",
        "cpu",
        "--batch-size",
        1,
        "--batch-size",
        5,
    ]
    options += ["--images", table.parent / "images", "--price-per-hour", 0.36, "--seconds", 0.1]
    result = json.loads(cli("bench", trained.model, *options, "--json").out)
    assert [run["setup"]["backend"] for run in result["runs"]] == ["onnxruntime", "torch"]
    assert "pillow" in result["machine"]["versions"]
    for run in result["runs"]:
        assert [row["batch_size"] for row in run["model_alone"]] == [1, 5]
        assert run["peak_memory"]["host_mb"] > 20
        for row in (*run["model_alone"], run["from_files"]):
            shown = [latency for latency in row["latency_ms"].values() if latency]
            assert len(shown) == 1 + (row["calls"] >= 72) + (row["calls"] >= 368)
            assert 0 < shown[0]["low"] <= shown[0]["value"] <= shown[-1]["value"] <= shown[-1]["high"]
            assert row["cost_per_million"] == pytest.approx(100 / row["images_per_second"]["value"])


def test_a_plain_onnx_file_with_a_fixed_batch_is_timed_and_profiled(tmp_path, cli):
    path = tmp_path / "plain.onnx"
    torch.onnx.export(torch.nn.Conv2d(3, 8, 3).eval(), (torch.zeros(2, 3, 16, 16),), path, verbose=False)
    assert "batch 2" in cli("bench", path, "--seconds", 0.1, "--device", "cpu").out
    assert potstill.profile(path, device="cpu")["model"]["flops_per_image"] == 2 * 8 * 14 * 14 * 27
    assert "Give --batch-size 2" in cli("bench", path, "--batch-size", 1).err
    assert "nothing to vary" in cli("bench", path, "--varying-batches").err
    assert cli("predict", path, path).code == 2


@pytest.mark.slow
def test_profile_ranks_a_planted_slow_layer_first(trained, table, tmp_path, cli, page):
    artifact = Artifact.open(trained.model)
    served = load_inference_model(artifact)
    with FlopCounterMode(display=False) as counter:
        served(torch.zeros(1, 32, 32, 3, dtype=torch.uint8))
    net = served.classifier.backbone.net
    width = net.bn1.num_features
    slow = torch.nn.Conv2d(width, width, 41, padding=20)
    net.maxpool = torch.nn.ModuleDict({"planted": slow, "pool": net.maxpool})
    net.maxpool.forward = lambda values: net.maxpool["pool"](slow(values))
    export_fp32(served, artifact.manifest.spec, tmp_path / "slow.onnx")
    options = ["--baseline", trained.model, "--images", table.parent / "images", "--out", tmp_path, "--device", "cpu"]
    shown = cli("profile", tmp_path / "slow.onnx", *options).out
    result = json.loads((tmp_path / "profile.json").read_text())
    first = result["model"]["layers"][0]
    assert (first["name"], first["flops_per_image"]) == ("maxpool.planted", 2 * 16 * 16 * slow.weight.numel())
    assert result["baseline"]["flops_per_image"] == counter.get_total_flops()
    assert sum(layer["flops_per_image"] for layer in result["baseline"]["layers"]) == counter.get_total_flops()
    assert [step["step"] for step in result["model"]["steps"]] == ["read", "decode", "resize", "copy", "model"]
    assert result["model"]["limiting_step"] == "model"
    change = result["comparison"]["layers"][0]
    assert (change["name"], change["verdict"], change["baseline_ms"]) == ("maxpool.planted", "added", None)
    assert all(row["bytes_per_image"] > 0 for row in result["model"]["layers"] if row["flops_per_image"])
    assert "overhead" in shown
    assert "baseline ms" in shown
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {"decode", "maxpool.planted"} <= {event["name"] for event in spans}
    assert all(event["dur"] >= 0 and event["ts"] >= 0 and event["pid"] in (1, 2) for event in spans)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "profile.html").as_uri())
    assert page.locator("section", has_text="Layers, per call").locator("td").first.inner_text() == "maxpool.planted"
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert not page.requests


def test_a_gpu_is_profiled_with_its_copies(trained, simulated_cuda):
    from tests.runtime.simulated_cuda import SimulatedRunner

    subject, setup = Subject.open(trained.model), RuntimeConfig("onnxruntime", "fp32", "cuda", 2)
    path = subject.graph(setup)
    runner = SimulatedRunner(simulated_cuda, path, setup, subject.signature, 4)
    side = Side(runner, subject.pixels()[:3], read_nodes(path, subject.signature, setup))
    measure([side])
    copy, model = step_times(side)
    assert (copy["step"], model["step"]) == ("copy", "model")
    assert model["images_per_second"] == pytest.approx(1e3 / model["ms_per_image"])
    assert all(layer.ms > 0 for layer in layer_work(side) if layer.products)


def test_tensorrt_layer_times_arrive_through_its_profiler_interface(trt):
    from potstill.runtime.backends.tensorrt_cuda import LayerTimes

    times = LayerTimes()
    for name in ("first", "second"):
        trt.IProfiler.report_layer_time(times, name, 2.0)
    assert [(kernel.name, kernel.start, kernel.seconds) for kernel in end_to_end(times.durations)] == [
        ("first", 0, 0.002),
        ("second", 0.002, 0.002),
    ]
