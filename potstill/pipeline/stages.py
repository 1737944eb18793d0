"""A run, stage by stage: data, teachers, ensemble, student, export."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from potstill import machine
from potstill.artifact import Artifact, onnx_file
from potstill.benchmarks.bench import files_per_second
from potstill.config import Recipe
from potstill.config.resolve import recipe_yaml
from potstill.modeling.ensemble import Ensemble
from potstill.pipeline.assembly import assemble
from potstill.pipeline.folder import MODEL, RECIPE, REPORT, SUMMARY, RunFolder
from potstill.pipeline.plan import Data, Plan, make_plan, read_data
from potstill.pipeline.results import ensemble_result, student_gaps, student_results, teacher_result
from potstill.progress import duration, say
from potstill.report.pages import write_card, write_report
from potstill.runtime.onnx_cpu import OnnxCpuRunner
from potstill.runtime.predictor import Predictor
from potstill.store import Store
from potstill.student.training import Student, train_control, train_student
from potstill.teachers.selection import choose_ensemble
from potstill.teachers.tuning import train_teacher

_FILES_TIMED = 512

Summary = dict[str, Any]


def run_stages(recipe: Recipe, out: RunFolder, store: Store, until: str | None) -> Summary:
    summary: Summary = {"out": str(out.path), "model": None, "passed": True, "results": [], "seconds": {}}
    started = time.monotonic()
    data = read_data(recipe, store)
    stages = [("data", recipe)] if until == "data" else _stages(make_plan(recipe, data, store), out, summary)
    summary |= {"data": data.summary(), "notes": list(data.catalog.notes), "machine": machine.describe()}
    with out.claimed():
        for stage, resolved in stages:
            summary["seconds"][stage] = round(time.monotonic() - started - sum(summary["seconds"].values()), 1)
            recipe = resolved
            if stage == until:
                break
        # A run that makes no model leaves an existing one together with its own recipe and summary.
        if summary["model"] or not (out.path / MODEL).exists():
            out.write(RECIPE, recipe_yaml(recipe))
            out.write(SUMMARY, json.dumps(summary, indent=1))
    say(f"Finished in {duration(time.monotonic() - started)}.")
    return summary


def _stages(plan: Plan, out: RunFolder, summary: Summary) -> Iterator[tuple[str, Recipe]]:
    """Does each stage and adds to `summary`. Yields the stage's name, and the recipe as far as it is resolved."""
    data, bench, results = plan.data, plan.bench, summary["results"]
    yield "data", plan.recipe

    teachers, rows = [], {}
    for planned in plan.teachers:
        say(f"Teacher {planned.settings.name}: {planned.settings.backbone}, {planned.settings.mode}, on {bench.device}")
        teachers.append(train_teacher(planned, data.train, data.val, bench))
        rows[planned.settings.name] = teacher_result(plan, teachers[-1], planned.settings.mode)
    results += rows.values()
    yield "teachers", plan.recipe

    ensemble, summary["ensemble"] = choose_ensemble(teachers, data.train, data.val, bench)
    for head, members in summary["ensemble"].items():
        say(f"Ensemble for {head}: {', '.join(f'{name} {share:.0%}' for name, share in members.items())}")
    results.append(ensemble_result(plan, ensemble, rows))
    yield "ensemble", plan.recipe

    best, shipped = _train_students(plan, ensemble, summary)
    plan = replace(plan, recipe=plan.recipe.model_copy(update={"student": best.plan.settings}))
    summary["lost_to_ensemble"] = student_gaps(plan, ensemble, shipped)
    yield "student", plan.recipe

    say("Exporting, and checking parity")
    _publish(assemble(plan, shipped, out.staging()), data, out, summary)
    yield "export", plan.recipe


def _train_students(plan: Plan, ensemble: Ensemble, summary: Summary) -> tuple[Student, Student]:
    """The best distilled student, and the one that ships: that student, or its control."""
    data, bench, seed = plan.data, plan.bench, plan.recipe.seed
    train, val = (part.with_heads(plan.recipe.student.heads) for part in (data.train, data.val))
    students = []
    for finalist in plan.students:
        say(f"Student: {finalist.plan.title}")
        students.append(train_student(finalist.plan, ensemble, train, data.extra, val, seed, bench))
    shipped = best = max(students, key=lambda student: (student.val_score, -student.val_loss))
    control = train_control(best.plan, train.labelled(), val, seed, bench)
    if control and control.val_score > best.val_score:
        shipped = control
        summary["notes"].append(
            "The control, trained on labels alone, beat the student on validation data, so it ships."
        )
        say(f"  {summary['notes'][-1]}")
    summary["shipped"] = "control" if shipped is control else "student"
    summary["results"] += student_results(plan, students, control, shipped)
    return best, shipped


def _publish(artifact: Artifact, data: Data, out: RunFolder, summary: Summary) -> None:
    manifest = artifact.manifest
    manifest.results = summary["results"] = [*summary["results"], *manifest.results]
    summary["variants"] = {name: v.model_dump() | {"passed": v.passed} for name, v in manifest.variants.items()}
    summary["passed"] = all(variant.passed for variant in manifest.variants.values() if variant.precision != "int8")
    if manifest.variants["fp32"].passed:
        summary["serving"] = _time_serving(artifact, data)
        write_card(artifact)
        artifact.save()
        out.publish(artifact)
        summary["model"] = str(out.path / MODEL)
        write_report(out.path / REPORT, manifest, summary)


def _time_serving(artifact: Artifact, data: Data) -> dict[str, Any]:
    precision = artifact.fastest("onnxruntime", machine.cpu_name(), "fp32")
    predictor = Predictor(artifact.manifest.spec, OnnxCpuRunner(artifact.file(onnx_file(precision)), precision))
    paths = data.catalog.photos.paths
    files_per_second(predictor, paths, 16)
    speed = files_per_second(predictor, paths, min(_FILES_TIMED, 4 * len(paths)))
    return {"setup": str(predictor.runner.setup), "files_per_second": speed}
