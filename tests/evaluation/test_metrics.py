from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics

from potstill.config import HeadSettings
from potstill.evaluation.calibration import calibrate, with_rule
from potstill.evaluation.metrics import Outcomes
from potstill.evaluation.ranking import ranking_metrics
from potstill.predictions import Predictions
from potstill.spec import Head
from potstill.tours.corrections import corrections
from tests.support import answering, labelled, made_up_catalog

SEEDS = strategies.integers(0, 2**32 - 1)


def outcomes(model, catalog):
    return next(iter(Outcomes.by_head(model, catalog).values()))


@given(SEEDS)
def test_single_label_metrics_agree_with_scikit_learn(seed):
    truth, answers = np.random.default_rng(seed).choice(list("abcd"), (2, 12))
    catalog = labelled("abcd", truth)
    catalog.targets["room"][:2] = -1
    judged = outcomes(answering("dcba", answers), catalog)
    truth, answers = truth[2:], answers[2:]
    assert judged.counted("accuracy") == pytest.approx(metrics.accuracy_score(truth, answers))
    assert judged.counted("macro_f1") == pytest.approx(
        metrics.f1_score(truth, answers, labels=np.unique(truth), average="macro")
    )


@given(SEEDS)
def test_multi_label_metrics_leave_out_unknown_cells(seed):
    random, head = np.random.default_rng(seed), Head(name="tags", kind="multi", classes=tuple("abc"), threshold=0.4)
    targets, scores = random.integers(-1, 2, (20, 3)), random.random((20, 3))
    judged = outcomes(Predictions([""] * 20, (head,), {"tags": scores}), made_up_catalog(head, targets))
    known = targets >= 0
    for name, score in (
        ("micro_f1", metrics.f1_score),
        ("precision", metrics.precision_score),
        ("recall", metrics.recall_score),
    ):
        assert judged.counted(name) == pytest.approx(score(targets[known], scores[known] >= 0.4))


@pytest.mark.parametrize("wrong", [0, 10, 50])
def test_the_interval_of_independent_images_is_jeffreys(wrong):
    estimate = outcomes(answering("ab", ["b"] * wrong + ["a"] * (100 - wrong)), labelled("ab", ["a"] * 100)).estimate(
        "accuracy"
    )
    assert [estimate.low, estimate.high] == pytest.approx(
        stats.beta(100.5 - wrong, wrong + 0.5).ppf([0.025, 0.975]), abs=0.006
    )


def test_images_of_one_group_count_as_one_draw():
    model = answering("ab", ["b"] * 80 + ["a"] * 320)
    independent, grouped = (
        outcomes(model, labelled("ab", ["a"] * 400, groups)).estimate("accuracy")
        for groups in (None, np.arange(400) // 4)
    )
    assert (grouped.high - grouped.low) / (independent.high - independent.low) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_calibration_finds_a_planted_overconfidence(kind):
    random, head = np.random.default_rng(0), Head(name="h", kind=kind, classes=tuple("abcd"))
    logits = random.normal(0, 2, (4000, 4))
    targets = (
        random.random(logits.shape) < expit(logits) if head.multi else random.multinomial(1, softmax(logits, axis=1))
    )
    (fitted,) = calibrate([head], {"h": 3 * logits}, {"h": targets.astype(np.int8)})
    assert fitted.temperature == pytest.approx(3, rel=0.07)
    # For calibrated scores, the threshold of best F1 is half of that F1, which is about 0.79 here.
    assert fitted.threshold == (pytest.approx(0.39, abs=0.08) if head.multi else 0.5)


def test_a_flawless_validation_set_does_not_make_the_model_certain():
    head, targets = Head(name="h", kind="single", classes=("a", "b")), np.eye(2, dtype=np.int8)[np.arange(50) % 2]
    (fitted,) = calibrate([head], {"h": 4.0 * targets}, {"h": targets})
    assert expit(4 / fitted.temperature) == pytest.approx(50.5 / 51, abs=1e-3)


@given(SEEDS, strategies.sampled_from(["single", "multi"]))
def test_every_reported_metric_agrees_with_scikit_learn(seed, kind):
    """With ties in the scores, unknown cells, and a class that no image has."""
    random, head = np.random.default_rng(seed), Head(name="h", kind=kind, classes=tuple("abcd"), threshold=0.45)
    scores = random.integers(1, 10, (30, 4)) / 10
    targets = (
        random.integers(-1, 2, (30, 4)) * [1, 1, 1, 0]
        if head.multi
        else np.eye(4, dtype=int)[random.integers(3, size=30)]
    )
    targets[:3] = -1
    predictions = Predictions([""] * 30, (head,), {"h": scores})
    details = outcomes(predictions, made_up_catalog(head, targets, random.integers(10, size=30))).details()
    columns = [
        (t[t >= 0], s[t >= 0], d[t >= 0])
        for t, s, d in zip(targets.T, scores.T, predictions.decisions("h").T, strict=True)
    ]
    present = [column for column in columns if column[0].any()]
    ranked = [column[:2] for column in present if not column[0].all()]
    expected = {
        "map": np.mean([metrics.average_precision_score(*pair) for pair in ranked]),
        "auroc": np.mean([metrics.roc_auc_score(*pair) for pair in ranked]),
    }
    truth, _, answers = map(np.concatenate, zip(*columns, strict=True))
    for name, score in (
        ("f1", metrics.f1_score),
        ("precision", metrics.precision_score),
        ("recall", metrics.recall_score),
    ):
        by_class = [score(wanted, chosen, zero_division=0) for wanted, _, chosen in present]
        expected |= {
            f"macro_{name}": np.mean(by_class),
            name.replace("f1", "micro_f1"): score(truth, answers, zero_division=0),
        }
        assert [of_class[name] for of_class in details["classes"].values() if of_class["support"]] == pytest.approx(
            by_class
        )
    assert {name: details["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert details["classes"]["d"] == {"support": 0, "precision": None, "recall": None, "f1": None}
    assert all(low <= details["metrics"][name] <= high for name, (low, high) in details["intervals"].items())


@given(SEEDS)
def test_weighted_ranking_agrees_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    scores, targets = random.integers(5, size=(20, 1)) / 5, np.array([0, 1, *random.integers(2, size=18)])[:, None]
    groups, weights = random.integers(6, size=20), random.random((6, 1)) + 0.1
    ranking = ranking_metrics(scores, targets, groups, weights)
    for name, score in (("map", metrics.average_precision_score), ("auroc", metrics.roc_auc_score)):
        assert ranking[name][0] == pytest.approx(score(targets, scores, sample_weight=weights[groups, 0]))


@given(SEEDS, strategies.sampled_from(["single", "multi"]))
def test_a_target_precision_gets_the_lowest_threshold_that_reaches_it(seed, kind):
    random, head = np.random.default_rng(seed), Head(name="h", kind=kind, classes=tuple("abc"))
    scores = np.vstack([[1, 0, 0], random.dirichlet([1] * 3, 60).round(2).clip(max=0.99)])
    targets = random.multinomial(1, scores / scores.sum(axis=1, keepdims=True))

    def precision(variant):
        return outcomes(Predictions([""] * 61, (variant,), {"h": scores}), made_up_catalog(variant, targets)).counted(
            "precision"
        )

    ruled = with_rule(head, HeadSettings(precision=0.8), scores, targets)
    assert precision(ruled) >= 0.8
    for lower in np.unique(scores if head.multi else scores.max(axis=1)):
        assert lower >= ruled.cut or precision(with_rule(head, HeadSettings(threshold=lower), scores, targets)) < 0.8


@given(strategies.lists(strategies.tuples(strategies.integers(-1, 3), strategies.integers(-1, 3)), max_size=9))
def test_tour_corrections_agree_with_brute_force(photos):
    def moved(names):
        return sum(true != -1 and (predicted == -1 or names[predicted] != true) for predicted, true in photos)

    predicted, true = np.array(photos, int).reshape(-1, 2).T
    assert corrections(predicted, true) == min(map(moved, permutations(range(4))))
    assert corrections(np.where(np.arange(len(true)) % 2, -1, predicted), true) >= corrections(predicted, true)
