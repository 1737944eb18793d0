import numpy as np
import pytest
import torch

from potstill.labelling import suspects
from potstill.labelling.judges import Judge
from potstill.spec import Head
from tests.support import made_up_catalog

HEAD = Head(name="room", kind="single", classes=("bathroom", "bedroom", "kitchen", "yard"))
TRUTH = np.arange(400) % 4
EXCHANGED = np.array([0, 2, 1, 3])[TRUTH]
OF_TWO_IN_FIVE = np.arange(400) // 4 % 5 < 2


def audit(monkeypatch, labels, named=TRUTH):
    """The wrong labels and the notes, when the features show the truth and the class names answer `named`."""
    random = np.random.default_rng(0)
    features = torch.from_numpy(np.float32(4 * np.eye(4, 8)[TRUTH] + random.normal(size=(400, 8))))
    judge = Judge(features, None, np.float32(7 * np.eye(4)[named] + random.normal(size=(400, 4))))
    monkeypatch.setattr(suspects, "make_judges", lambda *_: [judge])
    catalog = made_up_catalog(HEAD, np.eye(4, dtype=np.int8)[labels], random.permutation(400))
    found = suspects.find_suspects(catalog, [], None)
    return {suspect.row: suspect.suggestion for suspect in found if suspect.kind == "wrong_label"}, catalog.notes


def test_two_classes_that_are_often_exchanged_are_found_and_named(monkeypatch):
    labels = np.where(OF_TWO_IN_FIVE, EXCHANGED, TRUTH)
    wrong, (note,) = audit(monkeypatch, labels)
    assert wrong == {row: HEAD.classes[TRUTH[row]] for row in np.flatnonzero(labels != TRUTH)}
    assert "confuse 'bedroom' and 'kitchen': about 40% of the photos that look like 'bedroom'" in note


@pytest.mark.parametrize("named", [np.where(TRUTH == 2, 1, TRUTH), np.arange(400) // 4 % 4])
def test_class_names_that_mislead_cast_no_doubt_on_right_labels(monkeypatch, named):
    assert audit(monkeypatch, TRUTH, named) == ({}, [])


def test_classes_that_overlap_mainly_in_one_direction_are_no_mixup(monkeypatch):
    of_class = np.arange(400) // 4
    labels = np.where(of_class < np.where(TRUTH == 1, 22, 8), EXCHANGED, TRUTH)
    assert not audit(monkeypatch, labels)[1]


def test_random_swaps_name_no_pair_and_exchanged_names_blame_no_photo(monkeypatch):
    labels = np.where(np.arange(400) % 7 == 0, (TRUTH + 1 + np.arange(400) % 3) % 4, TRUTH)
    wrong, notes = audit(monkeypatch, labels)
    assert (set(wrong), notes) == (set(np.flatnonzero(labels != TRUTH)), [])
    wrong, (note,) = audit(monkeypatch, EXCHANGED)
    assert not wrong
    assert "'bedroom' and 'kitchen' swapped: nearly all photos" in note
