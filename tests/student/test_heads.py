"""The heads that a student starts from."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from scipy.special import expit

from potstill.spec import Head
from potstill.student.heads import images_for_heads, taught_heads
from potstill.training.ridge import LinearMap
from tests.support import labelled

TAGS = Head(name="tags", kind="multi", classes=tuple("abcd"))


def test_a_multi_label_head_follows_the_probabilities_however_sure_the_ensemble_is_of_an_absence():
    random = np.random.default_rng(0)
    features = random.normal(size=(2000, 6)).astype(np.float32)
    logits = features @ random.normal(size=(6, 4)).astype(np.float32) - 3
    exaggerated = np.where(logits < -5, 4 * logits, logits)
    embedder = SimpleNamespace(features=lambda *_: features, width=6)
    ensemble = SimpleNamespace(embedders=[], logits_from=lambda _: {"tags": exaggerated})
    heads = taught_heads(embedder, ensemble, [TAGS], None, None)
    answers = heads(torch.from_numpy(features))["tags"].sigmoid().detach().numpy()
    by_ridge = expit(LinearMap.fit(features, exaggerated)(features))
    assert np.abs(answers - expit(exaggerated)).mean() < np.abs(by_ridge - expit(exaggerated)).mean() / 3


def test_a_multi_label_head_is_fitted_on_all_training_images_like_the_controls():
    train = labelled("ab", ["a"] * 3000)
    assert images_for_heads(train, are_final=False) == 1024
    assert images_for_heads(train, are_final=True) == 3000
    with_tags = replace(train, heads=(TAGS,), targets={"tags": np.zeros((3000, 4), np.int8)})
    assert images_for_heads(with_tags, are_final=False) == 3000
