import numpy as np
import pytest
from scipy.special import softmax

from potstill.evaluation.agreement import estimated_drop
from potstill.spec import Head

HEAD = Head(name="room", kind="single", classes=tuple("abcde"))


def world(seed, images, noise):
    """A calibrated reference, labels drawn from it, and a model that is the reference with noise."""
    random = np.random.default_rng(seed)
    reference = 3 * random.normal(size=(images, 5))
    labels = (softmax(reference, axis=1).cumsum(axis=1) > random.random((images, 1))).argmax(axis=1)
    return reference, reference + noise * random.normal(size=reference.shape), np.eye(5, dtype=np.int8)[labels]


def counted_drop(reference, logits, targets):
    truth = targets.argmax(axis=1)
    return np.mean(reference.argmax(axis=1) == truth) - np.mean(logits.argmax(axis=1) == truth)


def drop(reference, logits, targets):
    return estimated_drop([HEAD], {"room": reference}, {"room": logits}, {"room": targets})


def test_with_few_labels_it_is_nearer_the_truth_than_counting_mistakes_and_knows_its_error():
    truth, estimated, counted = counted_drop(*world(0, 400_000, 1.5)), [], []
    for seed in range(1, 41):
        reference, logits, targets = world(seed, 600, 1.5)
        counted.append(counted_drop(reference[:150], logits[:150], targets[:150]))
        targets[150:] = -1
        estimated.append(drop(reference, logits, targets))
    misses = np.array([one.value for one in estimated]) - truth
    assert np.abs(misses).mean() < 0.6 * np.abs(np.array(counted) - truth).mean()
    assert np.mean([one.error for one in estimated]) == pytest.approx(misses.std(), rel=0.4)


def test_many_labels_show_a_model_that_is_better_than_the_reference():
    better, reference, targets = world(0, 5000, 2.0)
    assert drop(reference, better, targets).value < -0.05


def test_a_rare_class_counts_equally_in_an_uneven_head():
    targets = np.eye(5, dtype=np.int8)[np.r_[np.arange(980) % 4, [4] * 20]]
    reference = 10.0 * targets
    scores = {"room": reference}, {"room": reference * [1, 1, 1, 1, -1]}, {"room": targets}
    assert estimated_drop([HEAD], *scores).value == pytest.approx(0.02, abs=0.002)
    assert estimated_drop([HEAD], *scores, uneven=["room"]).value == pytest.approx(0.2, abs=0.01)
