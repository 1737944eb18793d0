"""A job on two Ray nodes that loses a worker, and is then repeated: ray_scenario.py MODEL PHOTOS OUT"""

import json
import sys
from pathlib import Path

import potstill
from benchmarks.loopback import stay_on_loopback
from benchmarks.two_nodes import killing_a_worker, two_nodes

stay_on_loopback()
model, photos, out = sys.argv[1], sys.argv[2], Path(sys.argv[3])
with two_nodes() as address:
    import ray

    ray.init(address)
    with killing_a_worker(out, after_parts=2) as killed:
        first = potstill.predict_on_ray(model, photos, out, scores=True, images_per_part=100)
    sorted(out.glob("*.parquet"))[3].unlink()
    second = potstill.predict_on_ray(model, photos, out, scores=True, images_per_part=100)
    ray.shutdown()
Path("results.json").write_text(json.dumps([len(killed), first, second]))
