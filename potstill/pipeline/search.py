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
from potstill.config.recipe import Range, SweepSettings
from potstill.config.resolve import recipe_yaml
from potstill.errors import BadInput, CannotMeasure, PotstillError
from potstill.evaluation.calibration import calibrated_loss
from potstill.models.devices import explaining_lack_of_memory
from potstill.pipeline.data import read_data
from potstill.pipeline.fitting import prepare, train_finalists, train_teachers
from potstill.pipeline.plan import make_plan
from potstill.progress import say
from potstill.run_folder import BEST, JOURNAL, TRIALS, RunFolder
from potstill.runtime.writing import write_csv
from potstill.store import Store, make_key
from potstill.teachers.selection import choose_ensemble

Resolver = Callable[[dict[str, Any]], Recipe]
"""From values for some keys to the recipe with them."""

_TRIALS_BEFORE_PRUNING = 3


class _Pruning(DummyLogger):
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


def search(resolve: Resolver, out: RunFolder, store: Store) -> dict[str, Any]:
    base = resolve({})
    space = {key: _distribution(key, bounds, resolve) for key, bounds in base.sweep.search.items()}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # Losses of another recipe or other data cannot be compared, so those get a study of their own.
    name = make_key(base.model_dump(exclude={"sweep": {"trials"}}), read_data(base, store).catalog.digest())
    with out.claimed():
        storage = JournalStorage(JournalFileBackend(str(out.path / JOURNAL), _AlreadyLocked()))  # type: ignore[arg-type]
        study = optuna.create_study(storage=storage, study_name=name, load_if_exists=True)
        study.pruner = (
            optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING) if base.sweep.prune else optuna.pruners.NopPruner()
        )
        for left in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(left.number, state=TrialState.FAIL)
            study.enqueue_trial(left.params)
        while (done := len(_rows(study, space))) < base.sweep.trials:
            study.sampler = _sampler(base.sweep, base.seed + done)
            trial = study.ask(space)
            values = _values(trial.params, space)
            say(f"Trial {done + 1} of {base.sweep.trials}: {json.dumps(values)}")
            try:
                study.tell(trial, _loss(resolve(values), trial, store))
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


def _values(params: Mapping[str, Any], space: Mapping[str, BaseDistribution]) -> dict[str, Any]:
    return {key: json.loads(params[key]) if isinstance(params[key], str) else params[key] for key in space}


@explaining_lack_of_memory()
def _loss(recipe: Recipe, trial: optuna.Trial, store: Store) -> float:
    plan = make_plan(recipe, read_data(recipe, store), store)
    tuned = [teacher.name for teacher in recipe.teachers if teacher.tuned]
    watched = {"student", f"student, seed {recipe.seed}"} if recipe.sweep.judge == "student" else set(tuned[-1:])
    context = replace(plan.context, loggers=lambda name: [_Pruning(trial)] * (name in watched))
    plan = prepare(replace(plan, context=context))
    ensemble, val = (
        choose_ensemble(train_teachers(plan), plan.data.train, plan.data.val, plan.context)[0],
        plan.lessons[1],
    )
    if recipe.sweep.judge == "student":
        return train_finalists(plan, ensemble)[1].val_loss
    return calibrated_loss(val.heads, ensemble.logits(val.photos, plan.context), val.targets, plan.context.uneven)


def _rows(study: optuna.Study, space: Mapping[str, BaseDistribution]) -> list[dict[str, Any]]:
    """A trial that failed without an error was interrupted. It is repeated, and does not count."""
    finished = [t for t in study.trials if t.state in (TrialState.COMPLETE, TrialState.PRUNED) or t.user_attrs]
    return [
        {
            "trial": number,
            "state": trial.state.name.lower(),
            "val_loss": trial.value,
            "values": _values(trial.params, space),
        }
        | {"error": trial.user_attrs.get("error")}
        for number, trial in enumerate(finished, 1)
    ]


def _write(
    study: optuna.Study, space: Mapping[str, BaseDistribution], resolve: Resolver, out: RunFolder
) -> dict[str, Any]:
    rows = _rows(study, space)
    flat = [row | {key: v if isinstance(v, str) else json.dumps(v) for key, v in row["values"].items()} for row in rows]
    with out.output(TRIALS).replacing() as partial:
        write_csv(partial, ["trial", "state", "val_loss", *space, "error"], flat)
    complete = [row for row in rows if row["state"] == "complete"]
    if not complete:
        raise CannotMeasure(
            f"No trial finished; {out.path / TRIALS} gives the causes. Correct the recipe or its ranges."
        )
    best = min(complete, key=lambda row: row["val_loss"])
    out.output(BEST).write_text(recipe_yaml(resolve(best["values"]).model_copy(update={"sweep": SweepSettings()})))
    return {"recipe": str(out.path / BEST), "best": best, "trials": rows}
