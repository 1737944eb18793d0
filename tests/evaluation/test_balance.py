import numpy as np
import pytest
from hypothesis import given, strategies
from scipy.special import softmax
from sklearn import metrics

from potstill.evaluation.calibration import LogLoss
from potstill.evaluation.metrics import Outcomes
from potstill.report.tables import class_remarks
from potstill.spec import Head
from tests.support import answering, labelled


def outcomes(classes, truth, answers):
    return Outcomes.by_head(answering(classes, answers), labelled(classes, truth))["room"]


@given(strategies.integers(0, 2**32 - 1))
def test_balanced_accuracy_and_loss_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    truth = np.array([*"abc", *random.choice(list("abc"), 30, p=[0.8, 0.15, 0.05])])
    answers, logits = random.choice(list("abc"), 33), random.normal(size=(33, 3))
    judged = outcomes("abc", truth, answers)
    assert judged.estimate("balanced_accuracy").value == pytest.approx(metrics.balanced_accuracy_score(truth, answers))
    weights = [1 / (truth == label).sum() for label in truth]
    expected = metrics.log_loss(truth, softmax(logits, axis=1), sample_weight=weights)
    loss = LogLoss(Head(name="room", kind="single", classes=tuple("abc")), judged.targets, balanced=True)
    assert loss(logits) == pytest.approx(expected, abs=0.04)


def test_a_flawless_score_on_one_rare_image_promises_little():
    truth = ["a"] * 90 + ["b"]
    score = outcomes("ab", truth, truth).headline()
    assert (score["value"], score["low"]) == (1, pytest.approx(0.57, abs=0.03))


def test_a_class_without_images_widens_the_interval_and_is_named():
    score = outcomes("ab", ["a"] * 90, ["a"] * 90).headline()
    assert score["low"] < 0.5
    assert "b cannot be measured" in class_remarks(score)


@pytest.mark.parametrize("counts", [[80, 3], [60, 20, 2, 1], [30] + [2] * 19])
def test_the_interval_covers_the_true_balanced_accuracy(counts):
    random, classes = np.random.default_rng(0), [f"class {at}" for at in range(len(counts))]
    truth, covered = np.repeat(np.arange(len(counts)), counts), 0
    for _ in range(30):
        recalls = random.uniform(0.5, 1, len(counts))
        answers = (truth + (random.random(len(truth)) > recalls[truth])) % len(counts)
        estimate = outcomes(classes, np.take(classes, truth), np.take(classes, answers)).estimate("balanced_accuracy")
        covered += estimate.low <= recalls.mean() <= estimate.high
    assert covered >= 26


def test_losing_the_rare_class_is_a_clear_drop_in_balanced_accuracy():
    truth = ["a"] * 300 + ["b"] * 12
    drop = outcomes("ab", truth, truth).drop_to(outcomes("ab", truth, ["a"] * 312), "balanced_accuracy")
    assert 0.25 < drop.low < drop.value == 0.5
