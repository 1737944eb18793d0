import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics

from potstill.evaluation.calibration import calibrate
from potstill.evaluation.metrics import Outcomes
from potstill.predictions import Predictions
from potstill.spec import Head
from tests.support import answering, labelled, made_up_catalog

SEEDS = strategies.integers(0, 2**32 - 1)


def outcomes(model, catalog):
    return next(iter(Outcomes.by_head(model, catalog).values()))


@given(SEEDS)
def test_single_label_metrics_agree_with_scikit_learn(seed):
    truth, answers = np.random.default_rng(seed).choice(list("abcd"), (2, 12))
    catalog = labelled("abcd", truth)
    catalog.targets["room"][:2] = -1
    found = outcomes(answering("dcba", answers), catalog)
    truth, answers = truth[2:], answers[2:]
    assert found.counted("accuracy") == pytest.approx(metrics.accuracy_score(truth, answers))
    assert found.counted("macro_f1") == pytest.approx(
        metrics.f1_score(truth, answers, labels=np.unique(truth), average="macro")
    )


@given(SEEDS)
def test_multi_label_metrics_leave_out_unknown_cells(seed):
    random, head = np.random.default_rng(seed), Head(name="tags", kind="multi", classes=tuple("abc"), threshold=0.4)
    targets, scores = random.integers(-1, 2, (20, 3)), random.random((20, 3))
    found = outcomes(Predictions([""] * 20, (head,), {"tags": scores}), made_up_catalog(head, targets))
    known = targets >= 0
    for name, score in (
        ("micro_f1", metrics.f1_score),
        ("precision", metrics.precision_score),
        ("recall", metrics.recall_score),
    ):
        assert found.counted(name) == pytest.approx(score(targets[known], scores[known] >= 0.4))


@pytest.mark.parametrize("wrong", [0, 10, 50])
def test_the_interval_of_independent_images_is_jeffreys(wrong):
    found = outcomes(answering("ab", ["b"] * wrong + ["a"] * (100 - wrong)), labelled("ab", ["a"] * 100)).estimate(
        "accuracy"
    )
    assert [found.low, found.high] == pytest.approx(
        stats.beta(100.5 - wrong, wrong + 0.5).ppf([0.025, 0.975]), abs=0.006
    )


def test_images_of_one_group_count_as_one_draw():
    model = answering("ab", ["b"] * 80 + ["a"] * 320)
    alone, grouped = (
        outcomes(model, labelled("ab", ["a"] * 400, groups)).estimate("accuracy")
        for groups in (None, np.arange(400) // 4)
    )
    assert (grouped.high - grouped.low) / (alone.high - alone.low) == pytest.approx(2, rel=0.1)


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
