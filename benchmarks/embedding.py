"""How closely the embedding follows the teacher, beside the student's own features: python benchmarks/embedding.py

It trains a small model on `houses`, and leaves it in runs/embedding for benchmarks/tour.py.
"""

import numpy as np
from common import DATA, RUNS, planned, publish, taught
from sklearn.metrics.pairwise import cosine_similarity

import potstill

NEIGHBOURS = 5
SETTINGS = {
    "data": {"labels": ["room"], "group": "listing"},
    "augment.flip": True,
    "teachers": [{"backbone": "facebook/dinov2-small", "size": 98}],
    "student": {"backbone": "mobilenetv3_large_100.ra_in1k", "size": 96, "epochs": 3, "control_rates": []},
}


def agreement(vectors, teachers):
    """The share of each photo's nearest neighbours that are the teacher's too, and the correlation over all pairs."""
    similarities = [cosine_similarity(side) for side in (vectors, teachers)]
    nearest = [np.argsort(-side, axis=1)[:, 1 : 1 + NEIGHBOURS] for side in similarities]
    shared = (nearest[0][:, :, None] == nearest[1][:, None]).any(axis=2).mean()
    pairs = np.triu_indices(len(vectors), 1)
    return f"{100 * shared:.1f}", f"{np.corrcoef([side[pairs] for side in similarities])[0, 1]:.2f}"


def main():
    plan = planned(DATA / "houses/labels.csv", SETTINGS)
    ensemble = taught(plan)
    model, photos = potstill.distill(plan, ensemble).model, plan.data.test.photos
    teachers = ensemble.embedders[0].features(photos, plan.context)[:]
    sides = {
        "the student's features": model.features(photos, plan.context).numpy(),
        "the embedding": model.predict(photos, plan.context).scores["embedding"],
    }
    rows = [[name, *agreement(vectors, teachers)] for name, vectors in sides.items()]
    publish(f"{len(photos)} test photos", ["", f"of {NEIGHBOURS} neighbours shared, %", "correlation"], rows)
    potstill.export_student(plan, model, RUNS / "embedding")


if __name__ == "__main__":
    main()
