"""A run, stage by stage: data, teachers, ensemble, student, export."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from potstill import machine
from potstill.artifact import Artifact, onnx_file
from potstill.benchmarks.bench import files_per_second
from potstill.config import Recipe
from potstill.config.resolve import recipe_yaml
from potstill.export.data_sources import remember_data
from potstill.export.publishing import publish, saved_teachers
from potstill.export.student import assemble
from potstill.pipeline.data import read_data
from potstill.pipeline.fitting import prepare, train_teachers
from potstill.pipeline.plan import Plan, make_plan
from potstill.pipeline.results import ENSEMBLE, Scoreboard
from potstill.pipeline.students import student_stage
from potstill.progress import duration, say
from potstill.report.card import write_card
from potstill.report.findings import write_report
from potstill.report.tables import export_name
from potstill.run_folder import LOGS, MODEL, RECIPE, REPORT, SUMMARY, TEACHERS, RunFolder
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.runtime.predictor import Predictor
from potstill.store import Store
from potstill.teachers.curve import learning_curve
from potstill.teachers.ensemble import Teacher
from potstill.teachers.saving import save_teacher
from potstill.teachers.selection import choose_ensemble
from potstill.tours.same_room import with_same_room
from potstill.training.distributed import DistributedContext
from potstill.training.loggers import make_loggers

_FILES_TIMED = 512

Summary = dict[str, Any]


def run_stages(
    recipe: Recipe, out: RunFolder, store: Store, until: str | None, distributed: DistributedContext
) -> Summary:
    """Of a distributed, only the leader exports and writes."""
    summary: Summary = {"out": str(out.path), "model": None, "passed": True, "results": [], "seconds": {}}
    started, loggers = time.monotonic(), make_loggers(recipe.report.loggers, out.path / LOGS)
    data = read_data(recipe, store)
    summary |= {"data": data.summary(), "notes": data.catalog.notes, "machine": machine.describe()}
    plan = None if until == "data" else make_plan(recipe, data, store, distributed)
    with out.claimed() if distributed.is_main_process else nullcontext():
        staged = out.staging("outputs") if distributed.is_main_process else out.path
        stages: Iterator[tuple[str, Recipe]] = iter([("data", recipe)])
        if plan:
            stages = _stages(replace(plan, context=replace(plan.context, loggers=loggers)), out, staged, summary)
        for stage, resolved in stages:
            summary["seconds"][stage] = round(time.monotonic() - started - sum(summary["seconds"].values()), 1)
            recipe = resolved
            if stage == until or (stage == "student" and not distributed.is_main_process):
                break
        # A run that makes no model leaves an existing one together with its own recipe and summary.
        if distributed.is_main_process and (summary["model"] or not (out.path / MODEL).exists()):
            (staged / RECIPE).write_text(recipe_yaml(recipe), "utf-8")
            (staged / SUMMARY).write_text(json.dumps(summary, indent=1), "utf-8")
        if distributed.is_main_process:
            publish(out, staged, [name for name in saved_teachers(recipe) if (staged / name).exists()])
    say(f"Finished in {duration(time.monotonic() - started)}.")
    return summary


def _stages(plan: Plan, out: RunFolder, staged: Path, summary: Summary) -> Iterator[tuple[str, Recipe]]:
    """Does each stage and adds to `summary`. Yields the stage's name, and the recipe as far as it is resolved."""
    yield "data", plan.recipe

    plan = prepare(plan)
    data, context, recipe, board = plan.data, plan.context, plan.recipe, Scoreboard(plan, summary["results"])
    teachers = [train_teachers(plan, repeat) for repeat in range(recipe.seeds)]
    for planned, *by_seed in zip(plan.teachers, *teachers, strict=True):
        board.add_teacher(by_seed if planned.settings.tuned else by_seed[:1], planned.settings.mode)
    if context.distributed.is_main_process and any(settings.save for settings in recipe.teachers):
        _save_teachers(plan, teachers[0], staged / TEACHERS)
    yield "teachers", recipe

    ensembles, shares = zip(*(choose_ensemble(own, data.train, data.val, context) for own in teachers), strict=True)
    for head, members in shares[0].items():
        say(f"Ensemble for {head}: {', '.join(f'{name} {share:.0%}' for name, share in members.items())}")
    board.add_ensemble(ensembles if any(settings.tuned for settings in recipe.teachers) else ensembles[:1])
    summary |= {"ensemble": shares[0], "lost_without_teacher": board.contributions(ensembles[0])}
    summary["learning_curve"] = learning_curve(plan.teachers, *plan.lessons, recipe.report.learning_curve, context)
    yield "ensemble", recipe

    best, shipped = student_stage(board, list(ensembles), summary)
    plan = board.plan = replace(plan, recipe=recipe.model_copy(update={"student": best.plan.settings}))
    yield "student", plan.recipe

    say("Exporting, and checking parity")
    if recipe.student.same_room and not all(head.multi for head in shipped.served.heads):
        shipped = with_same_room(shipped, ensembles[0], *plan.lessons, context)
    _describe(assemble(board, shipped, staged / MODEL), board, out, summary)
    yield "export", plan.recipe


def _save_teachers(plan: Plan, teachers: list[Teacher], staged: Path) -> None:
    for planned, teacher in zip(plan.teachers, teachers, strict=True):
        if planned.settings.save:
            save_teacher(planned.settings, planned.source, teacher, staged, plan.recipe.data.pad)


def _describe(artifact: Artifact, board: Scoreboard, out: RunFolder, summary: Summary) -> None:
    manifest = artifact.manifest
    manifest.results = board.rows
    summary["variants"] = {name: v.model_dump() | {"passed": v.passed} for name, v in manifest.variants.items()}
    summary["passed"] = all(variant.passed for variant in manifest.variants.values() if variant.precision != "int8")
    if manifest.variants["fp32"].passed:
        summary["serving"] = _time_serving(artifact, board.plan)
        served = board.predictions[export_name(summary["serving"]["precision"])]
        summary["lost_to_ensemble"] = board.gaps(board.predictions[ENSEMBLE], served)
        write_card(artifact)
        artifact.save()
        remember_data(artifact, board.plan.recipe, board.plan.context.store)
        summary |= {"model": str(out.path / MODEL), "model_id": artifact.id}
        started = time.monotonic()
        write_report(artifact.folder.parent / REPORT, manifest, summary, board.plan.data.reported[1], board.predictions)
        summary["report_seconds"] = round(time.monotonic() - started, 1)
    else:
        shutil.rmtree(artifact.folder)


def _time_serving(artifact: Artifact, plan: Plan) -> dict[str, Any]:
    precision = artifact.fastest("onnxruntime", machine.cpu_name(), "fp32")
    predictor = Predictor(artifact.manifest.spec, OnnxCpuRunner(artifact.file(onnx_file(precision)), precision))
    paths = plan.data.catalog.photos.paths
    files_per_second(predictor, paths, 16)
    speed = files_per_second(predictor, paths, min(_FILES_TIMED, 4 * len(paths)))
    return {"setup": str(predictor.runner.setup), "precision": precision, "files_per_second": speed}
