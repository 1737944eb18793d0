"""`potstill.predict_on_ray`. Ray Data hands the parts to the workers, and repeats those of a worker that dies."""

import logging
import os
import pickle
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from potstill.artifact import MANIFEST_FILE, WEIGHTS_FILE, Artifact
from potstill.errors import BadInput, CannotMeasure, PotstillError, first_line, require_extra
from potstill.host import quiet_loggers
from potstill.locations import is_url, locate
from potstill.outputs import PathLike
from potstill.progress import progress, say
from potstill.runtime.cluster.folder import PartsFolder
from potstill.runtime.cluster.parts import Part, cut_into_parts
from potstill.runtime.cluster.results import ClusterResult
from potstill.runtime.cluster.worker import Job, Labelled, Worker
from potstill.runtime.inputs import TableOptions
from potstill.runtime.tally import Tally
from potstill.store import file_sha256, make_key

_INPUTS_CHECKED = 16
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Workers:
    """How many workers a cluster has room for, and what each one takes."""

    count: int
    cpus: int
    gpus: int

    @classmethod
    def on(cls, nodes: Sequence[dict[str, float]], device: str | None, threads: int | None) -> "Workers":
        """For nodes with these resources: one for each GPU with its share of the cores, or else one for each core."""
        with_gpus = [node for node in nodes if node.get("GPU")] if device != "cpu" else []
        if device == "cuda" and not with_gpus:
            raise CannotMeasure("The cluster has no GPU. Add one, or leave out --device.")
        cpus = threads or max(1, min((int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus), default=1))
        room = [min(node.get("CPU", 0) // cpus, node["GPU"]) for node in with_gpus]
        count = int(sum(room or [node.get("CPU", 0) // cpus for node in nodes]))
        if not count:
            raise CannotMeasure(f"No node of the cluster has {cpus} cores for a worker. Add one, or lower --threads.")
        return cls(count, cpus, 1 if with_gpus else 0)


def predict_on_ray(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    address: str = "auto",
    scores: bool = False,
    embeddings: bool = False,
    keep: Sequence[str] = (),
    root: PathLike | None = None,
    images_per_part: int = 2000,
    backend: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> ClusterResult:
    """Label images on the Ray cluster at `address`, into Parquet files in the folder or bucket `out`.

    A repeated call skips the files that are finished. `inputs` are paths or URLs, and the other arguments are as for
    `load` and `Predictor.predict`. `threads` counts for each worker. A program that has called `ray.init` keeps its
    own connection.
    """
    require_extra("ray", "ray", "pyarrow")
    device = None if device == "auto" else device and device.lower()
    if device not in (None, "cpu", "cuda"):
        raise BadInput(f"On a cluster, Ray chooses among the GPUs. Give --device cpu or cuda, not {device}.")
    if images_per_part < 1 or (threads is not None and threads < 1):
        raise BadInput("--threads and images_per_part must be 1 or more.")
    artifact, folder = Artifact.open(model), PartsFolder.at(os.fspath(out))
    places = [os.fspath(place) for place in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    keep, root = tuple([keep] if isinstance(keep, str) else keep), os.fspath(root) if root else None
    parts = _listed_parts(places, TableOptions.of(keep, root), images_per_part)
    record = {"model": artifact.id, "scores": scores, "embeddings": embeddings, "keep": list(keep)}
    finished = folder.finished_parts(record, [part.name for part in parts])
    if finished:
        say(f"Keeping {len(finished):,} of {len(parts):,} parts, which are finished")
    waiting, tally = [part for part in parts if part.name not in finished], Tally(artifact.manifest.spec)
    worker_seconds, started = 0.0, time.perf_counter()
    if waiting:
        with _connected(address) as ray, progress("Labelling parts", len(waiting)) as advance:
            workers = Workers.on([node["Resources"] for node in ray.nodes() if node["Alive"]], device, threads)
            device, setups = "cuda" if workers.gpus else "cpu", set()
            job = Job(
                model_key=make_key("for workers", file_sha256(artifact.folder / MANIFEST_FILE), backend),
                model_files=partial(ray.get, ray.put(_model_files(artifact, backend))),
                running={"backend": backend, "precision": precision, "device": device, "threads": workers.cpus},
                out=folder,
                working_folder=str(Path.cwd()),
                local_inputs=_local_paths([*([root] if root else []), *places[:_INPUTS_CHECKED]]),
                keep=keep,
                root=root,
                scores=scores,
                embeddings=embeddings,
            )
            for labelled in _label(job, waiting, workers):
                if labelled.setup not in setups:
                    setups.add(labelled.setup)
                    say(f"Using model {artifact.id} with {labelled.setup}, on up to {workers.count:,} workers")
                tally.counts.update(labelled.counts)
                worker_seconds += labelled.seconds
                advance(1)
        say(tally.summary(time.perf_counter() - started))
    speed = (tally.labelled + tally.failed) / worker_seconds if worker_seconds else None
    if speed:
        say(f"Each worker took {speed:,.0f} images a second. The rows are in {folder.address}.")
    return {
        "out": folder.address,
        "model_id": artifact.id,
        "parts": len(parts),
        "skipped_parts": len(finished),
        "labelled": tally.labelled,
        "failed": tally.failed,
        "images_per_worker_second": speed,
    }


def _listed_parts(places: Sequence[str], options: TableOptions, images_per_part: int) -> list[Part]:
    parts = []
    with progress("Listing parts", None) as advance:
        for part in cut_into_parts(places, options, images_per_part):
            parts.append(part)
            advance(1)
    if not parts:
        raise BadInput(f"{locate(places[0]) if places else 'The list of inputs'} holds no images. Check the path.")
    if not any(is_url(place) or _local_paths([place]) for place in places):
        raise BadInput(f"{places[0]} does not exist. Check the path.")
    return parts


def _local_paths(places: Sequence[str]) -> tuple[str, ...]:
    """Those of the places that are on this machine's disks. A pattern or an archive's member gives what holds it."""
    found = []
    for path in (Path(place) for place in places if not is_url(place)):
        is_plain = isinstance(locate(path), Path) and not {"*", "{"} & set(path.name)
        found += [str(nearest) for nearest in ([path] if is_plain else [path, *path.parents]) if nearest.exists()][:1]
    return tuple(found)


def _model_files(artifact: Artifact, backend: str | None) -> dict[str, bytes]:
    names = [name for name in artifact.manifest.files if artifact.has(name)]
    # No default backend reads PyTorch's weights.
    paths = {name: artifact.file(name) for name in names if name != WEIGHTS_FILE or backend}
    paths[MANIFEST_FILE] = artifact.folder / MANIFEST_FILE
    return {name: path.read_bytes() for name, path in paths.items()}


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    """Yield the module `ray`, connected to a cluster."""
    import ray

    if ray.is_initialized():
        yield ray
        return
    if "://" in address:
        raise BadInput("Ray Data must start on a node of the cluster. Use `ray job submit`, with --ray auto.")
    host, _, port = address.rpartition(":")
    # Ray would start a cluster for `local`, and a starting cluster asks the clouds' metadata services where it runs.
    if not host and address != "auto":
        raise BadInput(f"--ray {address} names no running cluster. Give `auto` or HOST:PORT, or leave --ray out.")
    try:
        if host:  # Ray would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, OverflowError, ValueError) as error:
        raise CannotMeasure(f"Cannot connect to Ray at {address} ({first_line(error)}). Check --ray.") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _label(job: Job, parts: Sequence[Part], workers: Workers) -> Iterator[Labelled]:
    """What the workers say of each part, as they finish. Raises the first error that one of them meets."""
    import ray.data

    count = min(workers.count, len(parts))
    with quiet_loggers("ray.data"):
        dataset = ray.data.from_items([vars(part) for part in parts], override_num_blocks=len(parts))
        dataset.context.enable_progress_bars = False
        # Each worker holds one part in reserve. With more, the last ones would wait behind a busy worker.
        pool = ray.data.ActorPoolStrategy(
            min_size=1, initial_size=count, max_size=count, max_tasks_in_flight_per_actor=2
        )
        outcomes = dataset.map_batches(
            Worker, fn_constructor_args=[job], compute=pool, num_cpus=workers.cpus, num_gpus=workers.gpus
        )
        try:
            for batch in outcomes.iter_batches(batch_size=None, prefetch_batches=0):
                for outcome in map(pickle.loads, batch["outcome"]):
                    if isinstance(outcome, PotstillError):
                        raise outcome
                    yield outcome
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise CannotMeasure(
                f"The job stopped: {cause}. Each node needs this version of potstill. Finished parts are kept."
            ) from error
