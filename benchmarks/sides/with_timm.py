"""A plain timm fine-tune at the model's own size, with timm's transforms, exported to ONNX Runtime."""

import csv
import json
import os
import time
from copy import deepcopy

import onnxruntime
import timm
import torch
from PIL import Image
from protocol import main
from timm.optim import create_optimizer_v2
from torch.utils.data import DataLoader

MODEL, EPOCHS, BATCH, RATE = "mobilenetv3_large_100.ra_in1k", 10, 32, 5e-4
# As `--head-init-scale` of timm's training script. Without it, validation accuracy is far lower.
HEAD_SCALE = 0.001
# timm's default crops, down to 8% of a photo, suit long training from scratch, and did worse on validation images.
CROPS = (0.5, 1)


class Files(torch.utils.data.Dataset):
    def __init__(self, paths, labels, transform):
        self.paths, self.labels, self.transform = paths, labels, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, at):
        return self.transform(Image.open(self.paths[at]).convert("RGB")), self.labels[at]


def train(table, folder):
    with table.open() as file:
        rows = list(csv.DictReader(file))
    classes = sorted({row["label"] for row in rows})
    torch.manual_seed(0)
    model = timm.create_model(MODEL, pretrained=True, num_classes=len(classes)).to(memory_format=torch.channels_last)
    model.get_classifier().weight.data.mul_(HEAD_SCALE)
    config = timm.data.resolve_model_data_config(model)

    def loader(split):
        of_split, learning = [row for row in rows if row["split"] == split], split == "train"
        transform = timm.data.create_transform(**config, is_training=learning, scale=CROPS)
        files = Files([row["path"] for row in of_split], [classes.index(row["label"]) for row in of_split], transform)
        return DataLoader(files, BATCH, shuffle=learning, drop_last=learning)

    train_data, val_data = loader("train"), loader("val")
    optimiser = create_optimizer_v2(model, "adamw", RATE, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, EPOCHS * len(train_data), pct_start=0.15)
    most_right, best = -1, None
    for epoch in range(1, 1 + EPOCHS):
        model.train()
        for pixels, labels in train_data:
            logits = model(pixels.contiguous(memory_format=torch.channels_last))
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
            optimiser.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            right = sum(int((model(pixels).argmax(1) == labels).sum()) for pixels, labels in val_data)
        print(f"epoch {epoch} of {EPOCHS}: {right / len(val_data.dataset):.1%} on validation images", flush=True)
        if right >= most_right:
            most_right, best = right, deepcopy(model)
    folder.mkdir()
    example, batch = torch.zeros(2, *config["input_size"]), {0: torch.export.Dim("batch")}
    best.to(memory_format=torch.contiguous_format)
    torch.onnx.export(best, (example,), folder / "model.onnx", input_names=["x"], dynamic_shapes=(batch,))
    (folder / "model.json").write_text(json.dumps({"classes": classes, "config": config}))


def load(folder):
    saved, cores = json.loads((folder / "model.json").read_text()), len(os.sched_getaffinity(0))
    transform, sessions = timm.data.create_transform(**saved["config"]), {}
    for threads in (1, cores):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        sessions[threads] = onnxruntime.InferenceSession(folder / "model.onnx", options)
    torch.set_num_threads(1)

    def serve(paths, workers, threads, batch):
        loader = DataLoader(
            Files(paths, paths, transform),
            batch,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
        )
        answers = (sessions[threads].run(None, {"x": pixels.numpy()})[0].argmax(1) for pixels, _ in loader)
        return [saved["classes"][at] for batch in answers for at in batch]

    def seconds(paths, way):
        started = time.perf_counter()
        serve(paths, *way)
        return time.perf_counter() - started

    ways = [(workers, threads, batch) for workers in (0, 1, cores) for threads in sessions for batch in (4, 32)]

    def predict(paths):
        """The first call, which is not timed, finds the best workers, threads and batch size."""
        if len(ways) > 1:
            ways[:] = [min(ways, key=lambda way: seconds(paths[:256], way))]
        return serve(paths, *ways[0])

    return predict


if __name__ == "__main__":
    main(train, load)
