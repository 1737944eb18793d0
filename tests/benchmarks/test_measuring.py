import json

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.flop_counter import FlopCounterMode

import potstill
from potstill.artifact import Artifact
from potstill.export.tracing import export_fp32
from potstill.models.classifier import load_inference_model
from potstill.runtime.runner import end_to_end
from potstill.runtime.timing import quantile_interval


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
            p50, p95, p99 = row["latency_ms"].values()
            assert 0 < p50["low"] <= p50["value"] <= p95["value"] <= p99["value"] <= p99["high"]
            assert row["cost_per_million"] == pytest.approx(100 / row["images_per_second"]["value"])


def test_a_plain_onnx_file_with_a_fixed_batch_is_timed_and_profiled(tmp_path, cli):
    path = tmp_path / "plain.onnx"
    torch.onnx.export(torch.nn.Conv2d(3, 8, 3).eval(), (torch.zeros(2, 3, 16, 16),), path, verbose=False)
    assert "batch 2" in cli("bench", path, "--seconds", 0.1, "--device", "cpu").out
    assert potstill.profile(path, device="cpu")["model"]["flops_per_image"] == 2 * 8 * 14 * 14 * 27
    assert "Give --batch-size 2" in cli("bench", path, "--batch-size", 1).err
    assert cli("predict", path, path).code == 2


def test_profile_ranks_a_planted_slow_layer_first(trained, table, tmp_path, cli):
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
    assert "overhead" in shown
    assert "baseline ms" in shown
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {"decode", "maxpool.planted"} <= {event["name"] for event in spans}
    assert all(event["dur"] >= 0 and event["ts"] >= 0 and event["pid"] in (1, 2) for event in spans)


def test_tensorrt_layer_times_arrive_through_its_profiler_interface(trt):
    from potstill.runtime.backends.tensorrt_cuda import LayerTimes

    times = LayerTimes()
    for name in ("first", "second"):
        trt.IProfiler.report_layer_time(times, name, 2.0)
    assert [(kernel.name, kernel.start, kernel.seconds) for kernel in end_to_end(times.durations)] == [
        ("first", 0, 0.002),
        ("second", 0.002, 0.002),
    ]
