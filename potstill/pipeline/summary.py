"""A run's summary, which grows with each stage, and the files that a run leaves beside its model."""

import json
import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from potstill import machine
from potstill.artifact import Artifact
from potstill.benchmarks.bench import files_per_second
from potstill.config import Recipe
from potstill.config.resolve import recipe_yaml
from potstill.errors import PotstillError
from potstill.export.student import ExportedModel
from potstill.pipeline.advice import command_for, next_step
from potstill.pipeline.results import RunSummary, Serving
from potstill.pipeline.scoreboard import CONTROL, STUDENT, Scoreboard
from potstill.report.findings import write_report
from potstill.report.tables import export_name
from potstill.run_folder import MODEL, RECIPE, REPORT, SUMMARY
from potstill.runtime.backends.table import has_gpu_runtime
from potstill.runtime.opening import RuntimeOptions, open_runner, served_on_cpu
from potstill.runtime.predictor import Predictor
from potstill.runtime.runner import Runner
from potstill.student.distill import Student
from potstill.student.speed import missed_budget
from potstill.teachers.curve import learning_curve
from potstill.teachers.ensemble import Ensemble
from potstill.teachers.teacher import Teacher
from potstill.training.plan import Plan
from potstill.training.run_data import RunData

_FEWEST_FILES, _MOST_FILES, _SECONDS_TIMED = 16, 512, 4


def data_summary(out: Path, data: RunData, seconds: float) -> RunSummary:
    """The summary of a run that has only read its data."""
    return RunSummary(
        out=str(out),
        model=None,
        passed=True,
        results=[],
        seconds={"data": round(seconds, 1)},
        data=data.summary(),
        notes=data.catalog.notes,
        machine=machine.describe(),
    )


def write_recipe_and_summary(folder: Path, recipe: Recipe, summary: RunSummary) -> None:
    """Write both into a staging folder."""
    (folder / RECIPE).write_text(recipe_yaml(recipe), "utf-8")
    (folder / SUMMARY).write_text(json.dumps(summary, indent=1), "utf-8")


class SummaryBuilder:
    """Scores each stage's result as it comes, and notes how long the stage took with that."""

    def __init__(self, plan: Plan, out: Path, started: float) -> None:
        self.plan = plan
        self.recipe = plan.recipe
        """As far as it is resolved. After the student stage, it names the winner."""
        self._scoreboard = Scoreboard(plan)
        self._stage_started = time.monotonic()
        self.summary = data_summary(out, plan.data, self._stage_started - started)
        self.summary["results"] = self._scoreboard.rows

    def add_teachers(self, teachers: Sequence[Teacher]) -> None:
        """Each teacher's row."""
        self._scoreboard.add_teachers(teachers)
        self._end_stage("teachers")

    def add_ensemble(self, ensemble: Ensemble) -> None:
        """The ensemble's row, what each teacher adds to it, and what more labels would."""
        plan = self.plan
        self._scoreboard.add_ensemble(ensemble)
        self.summary["ensemble"] = ensemble.shares
        self.summary["lost_without_teacher"] = self._scoreboard.lost_without_teacher(ensemble)
        # The curve goes up to all training images, which would undo what a teacher has saved by seeing only a sample.
        saw_all = {teacher.name for teacher in ensemble.teachers if not teacher.sampled_images}
        teachers = [teacher for teacher in plan.teachers if teacher.settings.name in saw_all]
        self.summary["learning_curve"] = learning_curve(
            teachers, plan.student_train, plan.student_val, plan.recipe.report.learning_curve, plan.context
        )
        self._end_stage("ensemble")

    def add_student(self, student: Student) -> None:
        """The students' rows, and the gap between the ensemble and the model that ships."""
        self._scoreboard.add_student(student)
        self.recipe = self.plan.recipe_with(student.model.plan)
        self.summary["shipped"] = "control" if student.is_control else "student"
        predictions = student.model.predict(self.plan.data.reported.photos, self.plan.context)
        self.summary["lost_to_ensemble"] = self._scoreboard.lost_to_ensemble(predictions)
        if student.control:
            by_name = self._scoreboard.predictions
            self.summary["gained_over_control"] = self._scoreboard.gaps(by_name[STUDENT], by_name[CONTROL])
            rivals = {STUDENT: student.distilled[0], CONTROL: student.control[0]}
            heads = len(student.model.spec.heads)
            self.summary["validation"] = {name: model.val_score / heads for name, model in rivals.items()}
        if student.search:
            self.summary["search"] = student.search
            for row in student.search["candidates"]:
                row["command"] = command_for(Path(self.summary["out"]), row["overrides"])
        self.summary["next_step"] = next_step(self.summary, self.plan.recipe)
        self._end_stage("student")

    def add_export(self, exported: ExportedModel) -> None:
        """The files' rows. If there is a model, also its speed from image files, and the report beside it."""
        summary, variants = self.summary, exported.variants
        self._scoreboard.rows += exported.results
        self._scoreboard.predictions |= exported.predictions
        summary["variants"] = {name: v.model_dump() | {"passed": v.passed} for name, v in variants.items()}
        summary["passed"] = all(variant.passed for variant in variants.values() if variant.precision != "int8")
        if exported.folder:
            artifact = Artifact.open(exported.folder)
            summary["model"] = str(Path(summary["out"]) / MODEL)
            summary["model_id"] = artifact.id
            summary["serving"] = self._time_serving(artifact)
            served = exported.predictions[export_name(summary["serving"]["precision"])]
            summary["lost_to_ensemble"] = self._scoreboard.lost_to_ensemble(served)
            summary["next_step"] = next_step(summary, self.plan.recipe)
            if missed := missed_budget(self.plan, exported.folder):
                summary["passed"], summary["missed_budget"] = False, missed
                summary["notes"].append(missed)
            started = time.monotonic()
            report = exported.folder.with_name(REPORT)
            write_report(report, artifact.manifest, summary, self.plan.data.reported, self._scoreboard.predictions)
            summary["report_seconds"] = round(time.monotonic() - started, 1)
        self._end_stage("export")

    def _end_stage(self, stage: str) -> None:
        now = time.monotonic()
        self.summary["seconds"][stage] = round(now - self._stage_started, 1)
        self._stage_started = now

    def _open_as_served(self, artifact: Artifact) -> Runner:
        """On the run's GPU if the model is meant to serve there. A failure there must not cost the finished model."""
        device = self.plan.serving_device
        if device.type != "cpu" and has_gpu_runtime():
            try:
                return open_runner(artifact, RuntimeOptions(device=str(device)).resolve(artifact))
            except PotstillError as error:
                self.plan.data.note(f"The model cannot serve on {device}, so it is timed on the CPU. {error}")
        return open_runner(artifact, served_on_cpu(artifact))

    def _time_serving(self, artifact: Artifact) -> Serving:
        predictor = Predictor(artifact.manifest.spec, self._open_as_served(artifact))
        setup = predictor.runner.setup
        paths, size = self.plan.data.catalog.photos.paths, artifact.manifest.spec.input.size
        # OpenVINO compiles the model when it first gets a full batch, and again when it first gets a single image.
        for count in (predictor.runner.batch_size, 1):
            predictor.runner.run(np.zeros((count, size, size, 3), np.uint8))
        in_time = math.ceil(_SECONDS_TIMED * files_per_second(predictor, paths, _FEWEST_FILES))
        speed = files_per_second(predictor, paths, min(_MOST_FILES, 4 * len(paths), _FEWEST_FILES + in_time))
        return Serving(setup=str(setup), precision=setup.precision, files_per_second=speed)
