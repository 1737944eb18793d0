"""Putting a run's outputs in place, all together. A model that they replace is kept under `history/`."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from potstill.artifact import CARD_FILE, MANIFEST_FILE, Artifact, onnx_file
from potstill.config import Recipe
from potstill.errors import BadInput
from potstill.outputs import content_digest, move_together
from potstill.progress import say
from potstill.run_folder import HISTORY, MODEL, PREVIOUS, RECIPE, REPORT, SUMMARY, TEACHERS, RunFolder
from potstill.store import file_sha256

COMPANIONS = (RECIPE, SUMMARY, REPORT)
"""The files that describe the model beside them."""


def saved_teachers(recipe: Recipe) -> list[str]:
    """The paths, within the run's folder, of the teachers that the recipe saves."""
    return [f"{TEACHERS}/{quote(teacher.name, safe=' ')}" for teacher in recipe.teachers if teacher.save]


def check_run_folder(out: RunFolder, more: Sequence[str] = ()) -> None:
    """Raise `BadInput` if a run would replace something that no run left as it is. `more` are its further outputs."""
    for name in (MODEL, PREVIOUS):
        path = out.path / name
        if path.exists() and not (path / MANIFEST_FILE).is_file():
            raise BadInput(f"{path} exists, and no potstill run made it. Move it, or give --out another folder.")
    if (out.path / HISTORY).is_file():
        raise BadInput(f"{out.path / HISTORY} is a file, where a run keeps replaced models. Give --out another folder.")
    unrecorded = _unrecorded_companions(out)
    for name in (*COMPANIONS, *more):
        if name not in unrecorded:
            out.output(name).check()


def publish(out: RunFolder, staged: Path, teachers: Sequence[str] = ()) -> None:
    """Move what a run left in `staged` into its folder. `teachers` are the saved teachers' paths in both."""
    check_run_folder(out, teachers)
    trash, model, previous = out.staging("replaced"), out.path / MODEL, out.path / PREVIOUS
    companions = [name for name in COMPANIONS if (staged / name).exists()]
    replaces_model = (staged / MODEL).exists() and model.exists()
    is_repeat = replaces_model and _contents(model) == _contents(staged / MODEL)
    # The old companions leave first and the new ones come last, so that none ever lies beside another model.
    outdated = COMPANIONS if (staged / MODEL).exists() and not is_repeat else companions
    moves = [(out.path / name, trash / name) for name in outdated if (out.path / name).exists()]
    if replaces_model:
        _keep_engine_verdicts(model, staged / MODEL)
        if is_repeat and previous.exists():
            # Repeating a run must not push out the last model that was really different.
            moves.append((model, trash / MODEL))
        else:
            if previous.exists():
                if not _is_in_history(out, previous):
                    _keep(out, previous, ())
                moves.append((previous, trash / PREVIOUS))
            moves.append((model, previous))
        if not is_repeat or _unrecorded_companions(out):
            _keep(out, model, [out.path / name for name in COMPANIONS if (out.path / name).exists()])
    for name in teachers:
        (out.path / name).parent.mkdir(exist_ok=True)
        if (out.path / name).exists():
            is_same = content_digest(out.path / name) == content_digest(staged / name)
            kept = trash / Path(name).name if is_same else _next_entry(out, f"teacher-{Path(name).name}")
            moves.append((out.path / name, kept))
    for name in (*teachers, *companions):
        out.output(name).record_coming(staged / name)
    new = [MODEL] if (staged / MODEL).exists() else []
    move_together([*moves, *((staged / name, out.path / name) for name in (*new, *teachers, *companions))])
    shutil.rmtree(trash)
    shutil.rmtree(staged)


def _keep(out: RunFolder, model: Path, companions: Sequence[Path]) -> None:
    """Copy a model and the files that describe it into a new entry of the history."""
    partial = out.staging("history-entry")
    shutil.copytree(model, partial / MODEL)
    for path in companions:
        shutil.copy2(path, partial)
    entry = partial.rename(_next_entry(out, _model_id(model)))
    say(f"The earlier model {_model_id(model)} is kept in {entry}.")


def _next_entry(out: RunFolder, title: str) -> Path:
    history = out.path / HISTORY
    history.mkdir(exist_ok=True)
    numbers = [int(start) for path in history.iterdir() if (start := path.name.partition("-")[0]).isdecimal()]
    return history / f"{max(numbers, default=0) + 1:03}-{title}"


def _is_in_history(out: RunFolder, model: Path) -> bool:
    """Or is about to be, as a twin of the current model."""
    candidates = [out.path / MODEL, *(out.path / HISTORY).glob(f"*-{_model_id(model)}/{MODEL}")]
    contents = _contents(model)
    return any(_contents(candidate) == contents for candidate in candidates)


def _opened(model: Path) -> Artifact | None:
    """None for a damaged model, which is kept like any other."""
    with suppress(BadInput):
        return Artifact.open(model)
    return None


def _model_id(model: Path) -> str:
    artifact = _opened(model)
    return artifact.id if artifact else "damaged"


def _contents(model: Path) -> dict[str, str]:
    """The hash of each file, users' own included. Manifest and card hold timings, so a repeated run changes them."""
    artifact, ignored = _opened(model), set()
    if artifact:
        ignored = {MANIFEST_FILE, CARD_FILE} if artifact.card_is_unedited() else {MANIFEST_FILE}
    files = {path.relative_to(model).as_posix(): path for path in model.rglob("*") if path.is_file()}
    return {name: file_sha256(path) for name, path in files.items() if name not in ignored}


def _unrecorded_companions(out: RunFolder) -> list[str]:
    """Those of a run that left no record, or whose folder was copied without it. They are kept with their model."""
    artifact = _opened(out.path / MODEL)
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (
            artifact
            and json.loads((out.path / SUMMARY).read_bytes())["data"]["digest"] == artifact.manifest.data_digest
        ):
            return [name for name in COMPANIONS if out.output(name).record is None and (out.path / name).is_file()]
    return []


def _keep_engine_verdicts(model: Path, staged_model: Path) -> None:
    """What was found for an ONNX file's engine still holds when a repeated run writes the same file."""
    earlier, staged = _opened(model), Artifact.open(staged_model)
    for name, variant in earlier.manifest.variants.items() if earlier else ():
        file = onnx_file(name)
        if earlier and variant.engines and earlier.manifest.files.get(file) == staged.manifest.files.get(file, ""):
            staged.manifest.variants[name].engines = variant.engines
            staged.save()
