import os
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch

from potstill.errors import BadInput
from potstill.machine import gpus
from potstill.training.dataset import TrainSet
from potstill.training.distributed import DistributedContext
from potstill.training.lightning_module import EpochBatches
from potstill.training.throughput import training_throughput
from tests.support import ROOT
from tests.training.gpu_scenarios import NAMES, Scenarios


@pytest.mark.skipif(not gpus(), reason="no GPU")
@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("name", NAMES)
def test_training_on_a_gpu(name, precision, backbones, tmp_path, monkeypatch):
    monkeypatch.setenv("POTSTILL_STORE", str(tmp_path / "store"))
    getattr(Scenarios(backbones, tmp_path, precision), name)()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.14", reason="the pretend GPU needs PyTorch 2.14")
def test_training_on_a_pretend_gpu(backbones, tmp_path):
    command = [sys.executable, "-m", "tests.training.gpu_scenarios", backbones, tmp_path]
    environment = os.environ | {"POTSTILL_STORE": str(tmp_path / "store"), "CUDA_VISIBLE_DEVICES": "-1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize("command", ["run", "demo"])
def test_a_driver_that_is_too_old_is_named_with_the_way_on(command, table, tmp_path, cli, monkeypatch):
    card = [{"name": "Tesla T4", "driver": "550.54.15", "memory": "15360 MiB"}]
    for module in ("machine", "models.devices"):
        monkeypatch.setattr(f"potstill.{module}.gpus", lambda: card)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    result = cli(command, *([table] if command == "run" else []), "--out", tmp_path / "run")
    assert result.code == 3
    assert "Driver 550.54.15 found; CUDA 13 needs 580" in result.err and "CUDA_VISIBLE_DEVICES=-1" in result.err


def test_several_processes_are_not_put_on_one_card():
    with pytest.raises(BadInput, match="all 2 processes would share one GPU"):
        DistributedContext(world_size=2, local_world_size=2).device("cuda:1")


def test_a_dry_run_recomputes_activations_as_the_training_would(plan):
    embedder, settings = plan.teachers[1].embedder, plan.teachers[1].settings.model_copy(update={"checkpointing": True})
    backbone = embedder.load_backbone()
    training_throughput(backbone, embedder, settings, plan.context)
    assert backbone.net.grad_checkpointing


def test_a_network_is_loaded_once_for_all_views(plan):
    loads, embedder = [], plan.teachers[1].embedder
    counted = replace(embedder, key="never stored", load=lambda: loads.append(1) or embedder.load()).from_block(1)
    settings = plan.teachers[1].settings.model_copy(update={"views": 2})
    assert len(TrainSet(plan.data.val, counted, settings, 0, plan.context).inputs) == 3
    assert len(loads) == 1


def test_for_a_gpu_batches_are_read_by_another_thread_in_the_same_order(plan):
    def read(device):
        context, teacher, readers = replace(plan.context, device=torch.device(device)), plan.teachers[1], set()
        train_set = TrainSet(plan.data.train, teacher.embedder, teacher.settings, 0, context)
        batch = train_set.batch
        train_set.batch = lambda *arguments: readers.add(threading.current_thread()) or batch(*arguments)
        return torch.cat([batch["inputs"] for batch in EpochBatches(train_set, 0)]), readers

    (for_cpu, cpu_readers), (for_gpu, gpu_readers) = read("cpu"), read("cuda")
    assert torch.equal(for_cpu, for_gpu)
    assert cpu_readers == {threading.current_thread()} and len(gpu_readers - cpu_readers) == 1
