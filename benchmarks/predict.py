"""Image files to labels: potstill beside the usual ways to serve, taking turns in one run.

python benchmarks/predict.py runs/houses/model
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from common import DATA, compare_serving
from PIL import Image
from usual_serving import fastest, siglip_server, timm_servers

import potstill
from potstill.artifact import Artifact
from potstill.data.images import find_images


def write_large_photos(paths, folder, across, count=32):
    """Mosaics of real photos. With five across they keep their own resolution; with one, a photo is enlarged."""
    random, (width, height) = np.random.default_rng(0), (4000 // across, 3000 // across)
    folder.mkdir()
    for number in range(count):
        mosaic = Image.new("RGB", (4000, 3000))
        for tile, row in enumerate(random.choice(len(paths), across**2)):
            picture = Image.open(paths[row]).resize((width, height), Image.Resampling.BICUBIC)
            mosaic.paste(picture, (tile % across * width, tile // across * height))
        mosaic.save(folder / f"{number}.jpg", quality=90)
    return list(find_images(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--images", type=Path, default=DATA / "houses/images")
    parser.add_argument("--quick", action="store_true", help="leave out SigLIP-B and the 12-megapixel photos")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    artifact, paths = Artifact.open(arguments.model), list(find_images(arguments.images))
    predictor = potstill.load(arguments.model, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def timm_peer(files, trial_files, batch_size):
            servers = timm_servers(artifact, scratch, batch_size)
            best = fastest(servers, trial_files)
            return {f"timm transform, DataLoader, ONNX Runtime ({best})": (servers[best](files), len(files))}

        usual = timm_peer(paths, paths[:: 16 if arguments.quick else 4], 8)
        if arguments.quick:
            compare_serving("Listing photos", predictor, paths, usual)
            return
        few = paths[:: len(paths) // 16][:16]
        siglip = {"SigLIP-B in transformers, FP32": (siglip_server("cpu", torch.float32, 0, 8)(few), len(few))}
        compare_serving("Listing photos", predictor, paths, usual | siglip)
        # Reduced decoding skips the work per pixel but not the work per byte, so the gain depends on the detail.
        for kind, across in (("full of detail", 5), ("enlarged", 1)):
            large = write_large_photos(paths, scratch / kind, across)
            compare_serving(f"12-megapixel photos, {kind}", predictor, large, timm_peer(large, large[:12], 2))


if __name__ == "__main__":
    main()
