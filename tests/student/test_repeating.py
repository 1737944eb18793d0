from collections import defaultdict

import potstill
from potstill.training.dataset import TrainSet
from tests.support import write_photos


def test_a_control_with_the_same_steps_sees_as_many_different_views_as_the_student(recipe, tmp_path, monkeypatch):
    write_photos(tmp_path, 250, first=5000)
    overrides = {"student": {"epochs": 1, "control_same_steps": True, "embedding": False}}
    plan = potstill.prepare(recipe, unlabelled=[tmp_path / "images"], overrides=overrides)
    ensemble = potstill.build_ensemble(plan, potstill.train_teachers(plan))
    batch, shown = TrainSet.batch, defaultdict(set)

    def recording(self, rows, epoch):
        images = [self.photos.ids[row] for row in rows]
        shown[type(self).__name__].update(zip(images, self.view_numbers(rows, epoch), strict=True))
        return batch(self, rows, epoch)

    monkeypatch.setattr(TrainSet, "batch", recording)
    potstill.distill(plan, ensemble)
    assert len(shown["RepeatingSet"]) == len(shown["DistillationSet"]) > 2 * len(plan.data.train)
    assert {image for image, _ in shown["RepeatingSet"]} == set(plan.data.train.photos.ids)
