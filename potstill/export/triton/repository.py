"""Writing a Triton model repository: a decoder, the network, and an ensemble that takes image files."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from potstill.artifact import Artifact
from potstill.errors import BadInput
from potstill.export.triton import configs
from potstill.outputs import Output
from potstill.progress import say
from potstill.runtime.opening import MAX_BATCH, RuntimeOptions, model_file, open_runner, processor
from potstill.runtime.runner import RuntimeConfig
from potstill.runtime.signature import Signature
from potstill.spec import Precision
from potstill.store import Store

DEFAULT_NAME = "classifier"
# Triton's containers have an older Python than potstill installs on, so the decoder travels as source.
_DECODER_MODULES = ("errors", "spec", "data/decoding", "data/depth", "data/formats", "data/resizing")


@dataclass(frozen=True)
class Repository:
    """Where a repository is to go, and the name that clients will ask for."""

    output: Output
    name: str

    @classmethod
    def checked(cls, folder: Path, name: str, precisions: Sequence[str]) -> "Repository":
        """Raises `BadInput` for a name that Triton cannot have, or a folder that holds anything of the user's."""
        if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
            raise BadInput(f"--triton-name is {name!r}. Use only letters, digits, _, - and dots.")
        if len(set(precisions)) > 1:
            raise BadInput("A Triton repository holds one file of the model. Give one --precision.")
        repository = cls(Output(folder, "export", "--triton"), name)
        repository._remove_bytecode()
        repository.output.check_folder()
        return repository

    def write(self, artifact: Artifact, precision: Precision, tensorrt: bool, device: str | None) -> None:
        """Put the repository in place, whole. With `tensorrt`, it holds an engine for this machine's GPU."""
        if configs.IMAGE_NAME in artifact.manifest.spec.outputs:
            raise BadInput(f"In Triton, {configs.IMAGE_NAME!r} names the input. Give the head another name.")
        # ONNX Runtime's files are the same for each device, so this machine needs no GPU to copy one.
        backend, device = ("tensorrt", device) if tensorrt else ("onnxruntime", "cpu")
        setup = RuntimeOptions(backend, precision, device).resolve(artifact)
        with self.output.replacing_folder() as staged:
            self._write_network(staged, artifact, setup)
            self._write_decoder(staged, artifact)
            _write_model(staged, configs.ensemble_config(self.name, artifact.manifest.spec))
            self._remove_bytecode()
        say(
            f"Wrote {self.output.path}, in which Triton serves model {artifact.id} as {self.name!r}, with "
            f"{setup.row.title} in {precision}. Triton's Python needs the packages in "
            f"{configs.decoder_name(self.name)}/requirements.txt."
        )

    def _remove_bytecode(self) -> None:
        """Serving the repository leaves Python's caches in it, which are no edit of the user's."""
        for cache in list(self.output.path.glob("*/1/**/__pycache__")) if self.output.record else ():
            shutil.rmtree(cache, ignore_errors=True)

    def _write_network(self, repository: Path, artifact: Artifact, setup: RuntimeConfig) -> None:
        spec, source = artifact.manifest.spec, model_file(artifact, setup)
        name, profiles = "model.onnx", 0
        if setup.row.builds_engine:
            from potstill.runtime.backends.tensorrt_build import ENGINE_FILE, batch_profiles, cached_engine

            open_runner(artifact, setup)  # An engine that may not serve in potstill must not do so in Triton either.
            source = cached_engine(source, Signature.of(spec), MAX_BATCH, processor(setup), Store())
            name, profiles = ENGINE_FILE, len(batch_profiles(MAX_BATCH))
        files = _write_model(repository, configs.network_config(self.name, spec, setup, profiles))
        shutil.copyfile(source, files / name)
        for position, head in enumerate(spec.heads):
            lines = "".join(f"{' '.join(label.splitlines())}\n" for label in head.classes)
            (files.parent / configs.labels_file(position)).write_text(lines, "utf-8")

    def _write_decoder(self, repository: Path, artifact: Artifact) -> None:
        files = _write_model(repository, configs.decoder_config(self.name, artifact.manifest.spec))
        shutil.copyfile(Path(__file__).with_name("decoder.py"), files / "model.py")
        for module in _DECODER_MODULES:
            copy = files / "potstill" / f"{module}.py"
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(Path(__file__).parents[2] / f"{module}.py", copy)
            copy.with_name("__init__.py").touch()
        # Another Pillow may give other pixels.
        (files.parent / "requirements.txt").write_text(f"numpy\npillow=={version('pillow')}\npydantic>=2.14\n")


def _write_model(repository: Path, config: configs.Config) -> Path:
    """Make a model's folder with its config. Returns the folder for the files of its version 1."""
    folder = repository / config["name"]
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(configs.as_pbtxt(config), "utf-8")
    # Triton needs this folder even for an ensemble, and buckets and git drop empty ones.
    (folder / "1" / ".keep").touch()
    return folder / "1"
