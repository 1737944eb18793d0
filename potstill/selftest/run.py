"""Running the self-test, and its block of text for a bug report."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from potstill import machine
from potstill.errors import first_line
from potstill.host import quiet_loggers
from potstill.progress import say
from potstill.selftest.backends import check_backends
from potstill.selftest.handmade import handmade_specimen
from potstill.selftest.results import SelfTestCheck, SelfTestResult


def selftest() -> SelfTestResult:
    """Train and export two tiny models, and run them with every installed backend. Nothing is downloaded or kept.

    If no model can be trained and exported here, the backends are tried with an untrained one.
    """
    started, checks = time.monotonic(), []
    with _scratch_folder() as folder:
        for check in _all_checks(folder):
            say(f"{check['model']}, {check['step']}: {check['status']}")
            checks.append(check)
    has_run = any("images_per_second" in check for check in checks)
    passed = has_run and all(check["status"] != "failed" for check in checks)
    seconds, description = time.monotonic() - started, machine.describe()
    report = _report(passed, seconds, checks, description)
    return SelfTestResult(passed=passed, seconds=seconds, checks=checks, machine=description, report=report)


def _all_checks(folder: Path) -> Iterator[SelfTestCheck]:
    has_exported = False
    if find_spec("torch") and find_spec("pytorch_lightning"):
        for check in _checks_of_trained_models(folder):
            has_exported |= (check["step"], check["status"]) == ("export", "passed")
            yield check
    else:
        yield SelfTestCheck(model="ViT and CNN", step="train", status="skipped", detail="it needs the [train] extra")
    if not has_exported:
        yield from check_backends(handmade_specimen(folder))


def _checks_of_trained_models(folder: Path) -> Iterator[SelfTestCheck]:
    for name in ("ViT", "CNN"):
        step = "train"
        say(f"Training a tiny {name}")
        try:
            from potstill.selftest import trained

            with quiet_loggers("potstill"):
                plan, model = trained.train(name, folder)
            dtype = str(plan.context.dtype(model.module)).removeprefix("torch.")
            found = f"{model.val_score:.0%} right, on {plan.context.device} in {dtype}"
            yield SelfTestCheck(model=name, step=step, status="passed", detail=found)
            step = "export"
            with quiet_loggers("potstill"):
                specimen = trained.export(name, plan, model, folder)
        except Exception as error:  # A broken install fails in any way it likes, and saying how is the job.
            yield SelfTestCheck(model=name, step=step, status="failed", detail=first_line(error))
            continue
        yield SelfTestCheck(model=name, step=step, status="passed", detail="its files passed parity")
        yield from check_backends(specimen)


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A temporary folder that also holds the store, since a result from an earlier day would prove nothing."""
    before = os.environ.get("POTSTILL_STORE")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["POTSTILL_STORE"] = str(Path(scratch) / "store")
        try:
            yield Path(scratch)
        finally:
            del os.environ["POTSTILL_STORE"]
            if before is not None:
                os.environ["POTSTILL_STORE"] = before


def _report(passed: bool, seconds: float, checks: list[SelfTestCheck], description: dict[str, Any]) -> str:
    hardware = description["hardware"]
    lines = [
        f"potstill self-test: {'PASSED' if passed else 'FAILED'} in {seconds:.0f} s",
        f"System: {description['system']}, {hardware['cores']} cores of {hardware['cpu']}",
        f"GPU: {', '.join(hardware['gpus']) or 'none'}",
        f"Versions: {', '.join(f'{name} {version}' for name, version in description['versions'].items())}",
    ]
    for check in checks:
        line = f"{check['status']:<8}{check['model']}, {check['step']}: {check['detail']}"
        if "images_per_second" in check:
            line += f"; {check['latency_ms']:.2f} ms for one image, {check['images_per_second']:,.0f} images/s"
        lines.append(line)
    return "\n".join(lines)
