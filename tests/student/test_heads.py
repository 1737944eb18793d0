"""The heads that a student starts from."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from potstill.spec import Head
from potstill.student.heads import first_photos, taught_heads
from potstill.training.ridge import LinearMap
from tests.support import labelled

each_kind = pytest.mark.parametrize(("kind", "chances"), [("multi", expit), ("single", partial(softmax, axis=1))])


def features_and_logits():
    random = np.random.default_rng(0)
    features = 5 + random.normal(size=(2000, 6)).astype(np.float32)
    return features, 2 * (features - 5) @ random.normal(size=(6, 4)).astype(np.float32) - 3


def taught(kind, features, logits, **options):
    embedder = SimpleNamespace(features=lambda *_: features, width=features.shape[1])
    ensemble = SimpleNamespace(embedders=[], logits_from=lambda _: {"it": logits})
    return taught_heads(embedder, ensemble, [Head(name="it", kind=kind, classes=tuple("abcd"))], None, None, **options)


def taught_logits(kind, features, logits):
    return taught(kind, features, logits)(torch.from_numpy(features))["it"].detach().numpy()


@each_kind
def test_a_head_follows_the_probabilities_however_sure_the_ensemble_is_of_an_absence(kind, chances):
    features, logits = features_and_logits()
    exaggerated = logits + 3 * np.log(1e5 * chances(logits)).clip(max=0)
    fitted, by_ridge = taught_logits(kind, features, exaggerated), LinearMap.fit(features, exaggerated)(features)
    error, ridge_error = (np.abs(chances(ours) - chances(exaggerated)).mean() for ours in (fitted, by_ridge))
    assert error < ridge_error / {"multi": 3, "single": 2}[kind]


@each_kind
def test_on_the_teachers_own_features_a_head_gives_the_teachers_probabilities(kind, chances):
    features, logits = features_and_logits()
    np.testing.assert_allclose(chances(taught_logits(kind, features, logits)), chances(logits), atol=0.005)


def test_small_weights_are_far_smaller_and_answer_about_as_well_on_other_photos():
    random = np.random.default_rng(0)
    features = random.normal(size=(1200, 200)).astype(np.float32)
    # Half of what the ensemble goes by is hidden from the student.
    logits = 4 * (features[:, :4] + random.normal(size=(1200, 4)).astype(np.float32))
    usual, small = (taught("single", features[:600], logits[:600], small_weights=flag) for flag in (False, True))
    assert small.layers[0].weight.norm() < 0.6 * usual.layers[0].weight.norm()
    answers = (heads(torch.from_numpy(features[600:]))["it"].argmax(dim=1).numpy() for heads in (usual, small))
    by_usual, by_small = (np.mean(answer == logits[600:].argmax(axis=1)) for answer in answers)
    assert by_small > by_usual - 0.05


@pytest.mark.parametrize(("images", "untuned", "tuned"), [(100, 1024, 2100), (3000, 3000, 5000), (9000, 8192, 8192)])
def test_heads_are_fitted_on_all_photos_that_the_teachers_label_anyway(images, untuned, tuned):
    train, unlabelled = labelled("ab", ["a"] * images), labelled("ab", ["a"] * 2000).photos
    assert len(first_photos(train, unlabelled, is_tuned=False)) == untuned
    assert len(first_photos(train, unlabelled, is_tuned=True)) == tuned
