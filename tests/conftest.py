import gc
import logging
import os
import shutil
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import yaml
from hypothesis import settings

import potstill
from potstill.cli.main import main
from potstill.machine import usable_cores
from potstill.progress import show_messages
from tests import support

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
# PyTorch and its exporter make millions of objects, which the collector would otherwise walk again and again.
gc.set_threshold(100_000)
THREADS = min(torch.get_num_threads(), usable_cores())


@pytest.fixture(autouse=True)
def same_threads():
    """Runs agree to the last bit only at one thread count."""
    yield
    torch.set_num_threads(THREADS)


@pytest.fixture(autouse=True)
def messages_reach_capsys_and_caplog():
    show_messages()
    logging.getLogger("potstill").propagate = True


@pytest.fixture(scope="session", autouse=True)
def store(tmp_path_factory):
    from potstill.store import Store

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POTSTILL_STORE", str(tmp_path_factory.mktemp("store")))
        yield Store()


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    return support.write_backbones(tmp_path_factory.mktemp("backbones"))


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return support.write_photos(tmp_path_factory.mktemp("photos"), 240)


@pytest.fixture(scope="session")
def recipe(table, backbones):
    values = {
        "preset": "fast",
        "device": "cpu",
        "data": {"source": table.name, "labels": ["colour", "tags"], "group": "listing"},
        "augment": {"min_crop": 0.9},
        "teachers": [
            {"name": "siglip", "backbone": str(backbones / "siglip")},
            {"name": "vit", "backbone": str(backbones / "vit"), "size": 32, "mode": "lora", "epochs": 2},
        ],
        "student": {"backbone": str(backbones / "cnn"), "size": 32, "epochs": 3, "control_rates": [1]},
        # Whether INT8 serves depends on a timing, so only the tests that are about it export it.
        "export": {"precisions": ["fp32", "fp16"]},
        "report": {"learning_curve": [0.5]},
    }
    path = table.with_name("recipe.yaml")
    path.write_text(yaml.safe_dump(values))
    return path


@pytest.fixture(scope="session")
def trained(recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return SimpleNamespace(out=out, model=out / "model", summary=potstill.run(recipe, out))


@pytest.fixture
def model_copy(trained, tmp_path):
    return shutil.copytree(trained.model, tmp_path / "copy")


@pytest.fixture(scope="session")
def plan(recipe, store):
    return potstill.prepare(recipe)


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert "Traceback" not in err, err
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return call


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    if not (shutil.which("chromium") or os.environ.get("CI")):
        pytest.skip("install chromium to test the pages")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)


@pytest.fixture
def page(browser):
    """Fails the test on a console error. `page.requests` lists what the page asked the network for."""
    page, errors = browser.new_page(viewport={"width": 1280, "height": 720}), []
    page.requests = []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.url.startswith("http") and page.requests.append(sent.url))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def simulated_cuda(monkeypatch):
    from tests.runtime.simulated_cuda import SimulatedCuda

    simulation = SimulatedCuda()
    monkeypatch.setattr("potstill.runtime.backends.cuda.cudart", simulation)
    return simulation


@pytest.fixture(scope="session")
def trt():
    """TensorRT for RTX has nearly TensorRT's interface, and compiles without a GPU."""
    library = pytest.importorskip("tensorrt_rtx")
    if find_spec("tensorrt"):
        pytest.skip("TensorRT itself is installed, and the runner contract test builds real engines")
    # Only while these two are imported, or every later test would take TensorRT for installed.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", library)
        import potstill.runtime.backends.tensorrt_build
        import potstill.runtime.backends.tensorrt_cuda  # noqa: F401
    return library
