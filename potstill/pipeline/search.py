"""A sweep: Optuna draws recipes, and each is trained as far as the model that is judged, on validation data."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState
from pytorch_lightning.loggers.logger import DummyLogger

from potstill.config import Recipe
from potstill.config.recipe import Range, ReportSettings, SweepSettings
from potstill.config.resolve import recipe_yaml
from potstill.errors import BadInput, CannotMeasure, PotstillError
from potstill.evaluation.calibration import calibrated_loss
from potstill.host import quiet_loggers
from potstill.models.devices import using_torch
from potstill.pipeline.data import read_data
from potstill.pipeline.preparing import prepare
from potstill.pipeline.results import SweepResult, Trial
from potstill.progress import say
from potstill.run_folder import BEST, JOURNAL, TRIALS, RunFolder
from potstill.runtime.writing import write_csv
from potstill.store import Store, make_key
from potstill.student.distill import distill
from potstill.teachers.selection import build_ensemble
from potstill.teachers.training import train_teachers

Resolver = Callable[[dict[str, Any]], Recipe]
"""From values for some keys to the recipe with them."""

Space = Mapping[str, BaseDistribution]
"""The searched keys, each with its range."""

_TRIALS_BEFORE_PRUNING = 3


class _Pruning(DummyLogger):
    """Tells Optuna each epoch's loss. A callback would do too, but would keep the trial out of the store."""

    def __init__(self, trial: optuna.Trial) -> None:
        super().__init__()
        self.trial = trial

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "val_loss" in metrics and metrics["epoch"]:
            self.trial.report(metrics["val_loss"], int(metrics["epoch"]))
            if self.trial.should_prune():
                raise optuna.TrialPruned


class _AlreadyLocked:
    """The folder's own lock guards the journal. Optuna's would outlive a killed process."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


@quiet_loggers("optuna")
def search(resolve: Resolver, out: RunFolder, store: Store) -> SweepResult:
    """Try recipes until the study in `out` has as many trials as the recipe asks for."""
    base = resolve({})
    space = {key: _distribution(key, bounds, resolve) for key, bounds in base.sweep.search.items()}
    # Losses of another recipe or other data cannot be compared, so those get a study of their own.
    name = make_key(base.model_dump(exclude={"sweep": {"trials"}}), read_data(base, store).catalog.digest())
    with out.claimed():
        storage = JournalStorage(JournalFileBackend(str(out.path / JOURNAL), _AlreadyLocked()))  # type: ignore[arg-type]
        study = optuna.create_study(storage=storage, study_name=name, load_if_exists=True)
        study.pruner = (
            optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING) if base.sweep.prune else optuna.pruners.NopPruner()
        )
        for interrupted in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(interrupted.number, state=TrialState.FAIL)
            study.enqueue_trial(interrupted.params)
        while (done := len(_finished_trials(study, space))) < base.sweep.trials:
            study.sampler = _sampler(base.sweep, base.seed + done)
            trial = study.ask(space)
            values = _values(trial.params, space)
            say(f"Trial {done + 1} of {base.sweep.trials}: {json.dumps(values)}")
            try:
                study.tell(trial, _loss(resolve(values), trial))
            except optuna.TrialPruned:
                study.tell(trial, state=TrialState.PRUNED)
                say("  pruned")
            except PotstillError as error:
                trial.set_user_attr("error", str(error))
                study.tell(trial, state=TrialState.FAIL)
                say(f"  failed: {error}")
            with suppress(CannotMeasure):
                _write(study, space, resolve, out)
        return _write(study, space, resolve, out)


def _sampler(settings: SweepSettings, seed: int) -> optuna.samplers.BaseSampler:
    """Seeded anew for each trial, so that a resumed sweep draws what an unbroken one would."""
    if settings.sampler == "random":
        return optuna.samplers.RandomSampler(seed)
    return optuna.samplers.TPESampler(seed=seed, n_startup_trials=5)


def _distribution(key: str, bounds: Range, resolve: Resolver) -> BaseDistribution:
    """Also tries each end and choice on the recipe, so that a mistyped key or value stops the sweep at once."""
    for value in bounds.choices or (bounds.low, bounds.high):
        resolve({key: value})
    if bounds.low is None or bounds.high is None:
        return CategoricalDistribution([json.dumps(choice) for choice in bounds.choices])
    try:
        resolve({key: bounds.low + min(0.5, (bounds.high - bounds.low) / 2)})
    except BadInput:
        return IntDistribution(int(bounds.low), int(bounds.high), bounds.log)
    return FloatDistribution(bounds.low, bounds.high, bounds.log)


def _values(params: Mapping[str, Any], space: Space) -> dict[str, Any]:
    return {key: json.loads(params[key]) if isinstance(params[key], str) else params[key] for key in space}


@using_torch()
def _loss(recipe: Recipe, trial: optuna.Trial) -> float:
    """The calibrated validation loss of the model that the sweep judges."""
    plan = prepare(_without_extras(recipe))
    if recipe.sweep.judge == "student":
        watched = ["student", f"student, seed {recipe.seed}"]
    else:
        watched = [teacher.name for teacher in recipe.teachers if teacher.tuned][-1:]
    context = replace(plan.context, loggers=lambda name: [_Pruning(trial)] if name in watched else [])
    plan = replace(plan, context=context)
    ensemble = build_ensemble(plan, train_teachers(plan))
    if recipe.sweep.judge == "student":
        return distill(plan, ensemble).model.val_loss
    val = plan.student_val
    return calibrated_loss(val.heads, ensemble.logits(val.photos, context), val.targets, context.uneven)


def _without_extras(recipe: Recipe) -> Recipe:
    """Without the work that cannot change a validation loss."""
    student = recipe.student.model_copy(update={"control_rates": [], "refit": False, "embedding": False})
    heads = {name: rule.model_copy(update={"precision": None}) for name, rule in recipe.heads.items()}
    return recipe.model_copy(update={"seeds": 1, "student": student, "heads": heads, "report": ReportSettings()})


def _finished_trials(study: optuna.Study, space: Space) -> list[Trial]:
    """A trial that failed without an error was interrupted. It is repeated, and does not count."""
    ended = (TrialState.COMPLETE, TrialState.PRUNED)
    finished = [trial for trial in study.trials if trial.state in ended or "error" in trial.user_attrs]
    return [
        Trial(
            trial=number,
            state=trial.state.name.lower(),
            val_loss=trial.value,
            values=_values(trial.params, space),
            error=trial.user_attrs.get("error"),
        )
        for number, trial in enumerate(finished, 1)
    ]


def _write(study: optuna.Study, space: Space, resolve: Resolver, out: RunFolder) -> SweepResult:
    """Write the table of trials, and the best recipe so far."""
    trials, rows = _finished_trials(study, space), []
    for trial in trials:
        cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in trial["values"].items()}
        rows.append({**trial, **cells})
    with out.output(TRIALS).replacing() as partial:
        write_csv(partial, ["trial", "state", "val_loss", *space, "error"], rows)
    complete = [trial for trial in trials if trial["state"] == "complete"]
    if not complete:
        raise CannotMeasure(
            f"No trial finished; {out.path / TRIALS} gives the causes. Correct the recipe or its ranges."
        )
    best = min(complete, key=lambda trial: trial["val_loss"] or 0)
    out.output(BEST).write_text(recipe_yaml(resolve(best["values"]).model_copy(update={"sweep": SweepSettings()})))
    return SweepResult(recipe=str(out.path / BEST), best=best, trials=trials)
