"""The usual ways to serve an image classifier, for other scripts to time beside potstill."""

import itertools
import multiprocessing

import onnx
import onnx_ir
import onnxruntime
import timm
import torch
from common import per_second
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.io import decode_jpeg, read_file
from torchvision.transforms.v2.functional import resize

from potstill.artifact import onnx_file
from potstill.machine import usable_cores
from potstill.spec import INPUT_NAME

SIGLIP = "google/siglip-base-patch16-224"
# The rivals' loader workers start quickest this way, and their transforms need not be pickled.
multiprocessing.set_start_method("fork", force=True)


class Files(torch.utils.data.Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def fastest(servers, paths):
    """The best of several ways to serve, by name, each tried twice on these files."""
    speeds = {}
    for name, make in servers.items():
        serve = make(paths)
        speeds[name] = max(per_second(serve, len(paths)) for _ in range(2))
    return max(speeds, key=speeds.get)


def float_model(artifact, scratch):
    """The student's graph cut after its normalisation and without its embedding, its input's name, and a transform."""
    spec, model, source = artifact.manifest.spec, onnx.load(artifact.file(onnx_file("fp32"))), scratch / "whole.onnx"
    name = next(node for node in model.graph.node if node.op_type == "Conv").input[0]
    # A transformer reads the batch size off the pixels, which are cut away.
    for node in model.graph.node:
        if node.op_type == "Shape" and node.input[0] == INPUT_NAME:
            node.input[0] = name
    sorted_model = onnx_ir.from_proto(model)
    sorted_model.graph.sort()
    onnx_ir.save(sorted_model, source)
    onnx.utils.extract_model(source, scratch / "float.onnx", [name], [head.name for head in spec.heads])
    options = {"interpolation": "bicubic", "mean": spec.input.mean, "std": spec.input.std}
    return scratch / "float.onnx", name, timm.data.create_transform(spec.input.size, **options)


def plain_session(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def timm_servers(artifact, scratch, batch_size):
    """timm's transform, a DataLoader and ONNX Runtime, on the same student."""
    path, name, transform = float_model(artifact, scratch)

    def server(workers, threads):
        def make(paths):
            session = plain_session(path, threads)
            loader = DataLoader(
                Files(paths, transform), batch_size, num_workers=workers, persistent_workers=workers > 0
            )
            return lambda: [session.run(None, {name: batch.numpy()})[0].argmax(1) for batch in loader]

        return make

    cores = usable_cores()
    choices = itertools.product(sorted({0, 1, cores, cores + 1}), sorted({1, cores}))
    return {f"{workers} workers, {threads} model threads": server(workers, threads) for workers, threads in choices}


def half_precision_student(artifact):
    """The student in plain FP16 PyTorch on the GPU, from pixels shaped (batch, 3, size, size) to scores on the host."""
    from potstill.models.classifier import load_inference_model

    classifier = load_inference_model(artifact).cuda().classifier
    backbone, heads = classifier.backbone.half(), classifier.heads

    @torch.inference_mode()
    def scores(pixels):
        features = backbone(pixels.cuda(non_blocking=True).half())
        return [logits.softmax(1).cpu() for logits in heads(features).values()]

    return scores


def timm_gpu_servers(artifact):
    """timm's transform in a DataLoader's workers, and the student in FP16 PyTorch."""
    student, cores = half_precision_student(artifact), usable_cores()
    transform = timm.data.create_transform(artifact.manifest.spec.input.size, use_prefetcher=True)

    def server(workers, batch_size):
        def make(paths):
            files = Files(paths, transform)
            loader = DataLoader(files, batch_size, num_workers=workers, persistent_workers=True, pin_memory=True)
            return lambda: [student(batch) for batch in loader]

        return make

    return {choice: server(*choice) for choice in itertools.product((cores - 1, cores, cores + 1), (32, 64))}


def nvjpeg_servers(artifact):
    """torchvision's JPEG decoder for GPUs, with the resizing there too, and the student in FP16 PyTorch."""
    student, size = half_precision_student(artifact), artifact.manifest.spec.input.size

    def label(paths):
        images = decode_jpeg([read_file(path) for path in paths], "RGB", "cuda")
        return student(torch.stack([resize(image, [size, size]) for image in images]))

    def server(batch_size):
        return lambda paths: lambda: [label(batch) for batch in itertools.batched(paths, batch_size)]

    return {batch_size: server(batch_size) for batch_size in (32, 128, 256)}


def siglip_server(device, dtype, workers, batch_size):
    """transformers' processor and SigLIP-B's vision tower."""
    import transformers

    transformers.logging.set_verbosity_error()
    processor = transformers.AutoImageProcessor.from_pretrained(SIGLIP)
    model = transformers.SiglipVisionModel.from_pretrained(SIGLIP, dtype=dtype).to(device).eval()

    def make(paths):
        files = Files(paths, lambda image: processor(image, return_tensors="pt").pixel_values[0])
        loader = DataLoader(
            files, batch_size, num_workers=workers, persistent_workers=workers > 0, pin_memory=device != "cpu"
        )
        return torch.inference_mode()(lambda: [model(batch.to(device, dtype)).pooler_output.cpu() for batch in loader])

    return make
