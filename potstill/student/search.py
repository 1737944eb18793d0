"""The search for the student: fitted heads first, then short tuning for the best of each backbone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from potstill.evaluation.agreement import Drop
from potstill.progress import say
from potstill.student.durations import Durations, seconds_left
from potstill.student.results import CandidateRow, SearchSummary
from potstill.student.speed import NO_BUDGET, Speed, Stopwatch, budget_of
from potstill.student.training import StudentTraining
from potstill.student.trials import Trials, trial_epochs
from potstill.teachers.ensemble import Ensemble
from potstill.training.plan import Plan, StudentPlan

DEFAULT_MAX_DROP = 0.01
DEFAULT_SPEED_UP = 10
# Candidates whose speeds differ by less than this factor count as equally fast.
_SAME_SPEED = 1.1
# The file that ships may be slower than a candidate's, as when parity keeps some of its layers in float.
_ROOM_IN_BUDGET = 1.1
# The most of a candidate's drop that tuning is expected to take away.
_TUNING_MAY_CLOSE = 0.5
# With `minutes`, the search takes at most this share of the time that is left when it starts.
_SEARCH_SHARE = 0.35


@dataclass
class Contender:
    """A candidate that has been tried."""

    plan: StudentPlan
    untuned: Drop
    """With fitted heads on the pretrained backbone."""
    tuned: Drop | None = None
    """After a short tuning, if it got one."""

    @property
    def drop(self) -> Drop:
        """The better of the two, since training keeps the starting weights if it cannot improve on them."""
        return self.tuned if self.tuned and self.tuned.value < self.untuned.value else self.untuned


class Search:
    """Finds the candidate that the recipe's dials ask for. It trains none in full."""

    def __init__(self, plan: Plan, ensemble: Ensemble, training_of: Callable[[StudentPlan], StudentTraining]) -> None:
        settings = plan.recipe.student
        self.plan = plan
        self.ensemble = ensemble
        self.training_of = training_of
        self.trials = Trials.of(plan, ensemble)
        self.stopwatch = Stopwatch(plan)
        self.contenders: list[Contender] = []
        self.has_dial = settings.has_budget or settings.max_drop is not None
        self.max_drop = settings.max_drop if self.has_dial else DEFAULT_MAX_DROP
        self.budget = self._with_room(budget_of(settings))
        self.durations = Durations(plan)
        self._seconds_at_start = seconds_left(plan)

    def run(self) -> tuple[Contender, str]:
        """The winner, and a sentence on why it won."""
        say(f"Searching {len(self.plan.students)} candidates for the student")
        self._try_from_the_cheapest()
        self._tune_finalists()
        while True:
            winner, reason = self._choose()
            if self.stopwatch.is_settled(winner.plan):
                return winner, reason
            self.stopwatch.time(winner.plan)  # Its speed was an estimate, and the real one may change the choice.

    def summary(self, winner: Contender, trained: StudentPlan, reason: str) -> SearchSummary:
        """The contenders, for people. `trained` is the winner with the settings that it was trained with."""
        speeds = [self.stopwatch.files_per_second(contender.plan) for contender in self.contenders]
        shipped, rows, least_drop = trained.settings.model_dump(mode="json"), [], float("inf")
        for speed, contender in sorted(zip(speeds, self.contenders, strict=True), key=lambda pair: -pair[0]):
            student, drop = contender.plan, contender.drop
            settings = student.settings.model_dump(mode="json")
            rows.append(
                CandidateRow(
                    name=student.title,
                    trial="tuned" if drop is contender.tuned else "heads",
                    drop=drop.value,
                    error=drop.error,
                    images_per_second=self.stopwatch.speed(student).images_per_second,
                    files_per_second=speed,
                    timed=self.stopwatch.has_timed(student),
                    on_frontier=drop.value < least_drop,
                    chosen=contender is winner,
                    overrides={f"student.{key}": value for key, value in settings.items() if value != shipped[key]},
                )
            )
            least_drop = min(least_drop, drop.value)
        images, device = len(self.trials.judge.photos), self.plan.serving_device.type
        return SearchSummary(reason=reason, images=images, device=device, candidates=rows)

    def needs_no_tuning(self, contender: Contender) -> bool:
        """Whether heads alone leave it so close to the ensemble that tuning could gain next to nothing."""
        return contender.untuned.value + contender.untuned.error <= min(DEFAULT_MAX_DROP, self.max_drop or math.inf)

    @cached_property
    def ensemble_throughput(self) -> float:
        """The ensemble's images per second in PyTorch, on the device that the student is timed on.

        It is timed anew beside the candidates, since the machine may have had another load when the teachers ran.
        """
        device, embedders = self.plan.serving_device, self.ensemble.embedders
        return self.plan.context.distributed.broadcast(
            lambda: 1 / sum(1 / self.plan.throughput(embedder, device, anew=True) for embedder in embedders)
        )

    def _with_room(self, budget: Speed) -> Speed:
        """A somewhat stricter budget, unless that would leave no candidate."""
        stricter = budget.times(_ROOM_IN_BUDGET)
        return stricter if any(self.stopwatch.meets(student, stricter) for student in self.plan.students) else budget

    def _try_from_the_cheapest(self) -> None:
        for student in self.plan.students:
            if self._is_outclassed(student) or not self.stopwatch.meets(student, self.budget):
                continue
            if any(self._is_faster(close.plan, student) for close in self._surely_close()):
                continue
            if self.contenders and not self._has_time_for(student, epochs=0):
                continue
            contender = Contender(student, self.trials.with_heads_alone(student))
            self.contenders.append(contender)
            say(f"  {student.title}, heads alone: {contender.untuned} below the ensemble")
            hoped_for = Drop((1 - _TUNING_MAY_CLOSE) * contender.untuned.value, contender.untuned.error)
            if self._is_surely_close(hoped_for) and not self._is_surely_close(contender.untuned):
                self._tune(contender)

    def _is_outclassed(self, student: StudentPlan) -> bool:
        """Whether its backbone has so far been further behind another than tuning could make up for."""
        own = [one.untuned for one in self.contenders if one.plan.source.name == student.source.name]
        if not own:
            return False
        best = min(contender.untuned.value for contender in self.contenders)
        return _after_tuning(own[-1]) > max(best, DEFAULT_MAX_DROP)

    def _tune_finalists(self) -> None:
        """The best candidate of each backbone gets a short tuning, unless that could not change the choice."""
        if close := self._surely_close():
            hopeful = [one for one in self.contenders if _after_tuning(one.untuned) <= (self.max_drop or 0)]
            eligible = [one for one in hopeful if self._is_faster(one.plan, self._fastest(close).plan)]
        else:
            eligible = self._fast_enough()
        finalists: dict[str, Contender] = {}
        for contender in sorted(eligible, key=lambda one: one.untuned.value):
            finalists.setdefault(contender.plan.source.name, contender)
        # The leader comes last, since it needs no tuning if the others stay behind even with theirs.
        for contender in reversed(list(finalists.values())[: self.plan.recipe.student.finalists]):
            is_beaten = any(self._is_faster(one.plan, contender.plan) for one in self._surely_close())
            if not is_beaten and contender is not self._choose()[0]:
                self._tune(contender)

    def _tune(self, contender: Contender) -> None:
        epochs = trial_epochs(contender.plan)
        if contender.tuned is None and epochs and self._has_time_for(contender.plan, epochs):
            contender.tuned = self.trials.with_short_tuning(self.training_of(contender.plan))
            say(f"  {contender.plan.title}, briefly tuned: {contender.tuned} below the ensemble")

    def _has_time_for(self, student: StudentPlan, epochs: int) -> bool:
        """Whether this trial fits into the search's time, and the candidate could then still be finished."""
        if self.plan.deadline is None:
            return True
        seconds = self.durations.trial(student, epochs, len(self.trials.photos), len(self.trials.judge.photos))
        left = seconds_left(self.plan) - seconds
        is_within_share = not seconds or left >= (1 - _SEARCH_SHARE) * self._seconds_at_start
        if epochs:
            # A trial's weights are thrown away, so it may not take the time in which the leader would be trained.
            leader = _most_accurate(self._within_budget()).plan
            left -= self.durations.training(leader, leader.settings.epochs, len(self.plan.data.train))
        return is_within_share and left >= self.durations.finishing(student)

    def _choose(self) -> tuple[Contender, str]:
        within = "within the speed budget" if self.budget != NO_BUDGET else "that the search tried"
        if close := self._surely_close():
            return self._fastest(close), f"It is the fastest candidate {within} that is {self._limit()}."
        best = _most_accurate(self._within_budget())
        if self.has_dial:
            return best, f"It is the most accurate candidate {within}."
        if best.drop.value - best.drop.error <= DEFAULT_MAX_DROP:
            return best, (
                f"No candidate is clearly {self._limit()}. This is the most accurate one, and its gap is within noise "
                "of that limit."
            )
        best, fast = _most_accurate(self._fast_enough()), f"{DEFAULT_SPEED_UP} times as fast"
        if self.stopwatch.meets(best.plan, self._default_budget()):
            return best, f"No candidate is {self._limit()}. This is the most accurate one that is at least {fast}."
        return best, f"No candidate is {self._limit()}, and none is {fast}. This is the most accurate one."

    def _limit(self) -> str:
        points = 100 * (self.max_drop or 0)
        return f"within {points:g} {'point' if points == 1 else 'points'} of the ensemble"

    def _is_surely_close(self, drop: Drop) -> bool:
        return self.max_drop is not None and drop.value + drop.error <= self.max_drop

    def _surely_close(self) -> list[Contender]:
        return [one for one in self._within_budget() if self._is_surely_close(one.drop)]

    def _within_budget(self) -> list[Contender]:
        """All of them if a timing has just put the last one outside. The file that ships is checked in the end."""
        for budget in (self.budget, budget_of(self.plan.recipe.student)):
            if within := [one for one in self.contenders if self.stopwatch.meets(one.plan, budget)]:
                return within
        return self.contenders

    def _fast_enough(self) -> list[Contender]:
        """Those that may ship although they are not close to the ensemble."""
        if self.has_dial:
            return self._within_budget()
        # The most accurate is asked first, so that the others' speeds are estimated from the likely winner's.
        ranked = sorted(self.contenders, key=lambda one: one.drop.value)
        return [one for one in ranked if self.stopwatch.meets(one.plan, self._default_budget())] or ranked

    def _default_budget(self) -> Speed:
        return Speed(DEFAULT_SPEED_UP * self.ensemble_throughput, NO_BUDGET.latency_ms)

    def _is_faster(self, student: StudentPlan, other: StudentPlan) -> bool:
        return self.stopwatch.files_per_second(student) > _SAME_SPEED * self.stopwatch.files_per_second(other)

    def _fastest(self, contenders: Sequence[Contender]) -> Contender:
        """Of those that are about equally fast, as when decoding is the limit, the most accurate."""
        unbeaten = [one for one in contenders if not any(self._is_faster(o.plan, one.plan) for o in contenders)]
        return _most_accurate(unbeaten)


def _after_tuning(untuned: Drop) -> float:
    """The least drop that tuning is expected to leave."""
    return (1 - _TUNING_MAY_CLOSE) * (untuned.value - untuned.error)


def _most_accurate(contenders: Sequence[Contender]) -> Contender:
    return min(contenders, key=lambda contender: contender.drop.value)
