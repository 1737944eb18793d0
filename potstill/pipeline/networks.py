"""The teachers and the student that a caller passes from Python, as recipe keys and as sources."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from potstill.artifact import is_model_folder
from potstill.errors import BadInput
from potstill.locations.models import remote_name
from potstill.run_folder import MODEL

if TYPE_CHECKING:
    from torch import nn

    from potstill.models.custom import Network
    from potstill.models.sources import Source

type TeacherChoice = Network | nn.Module | str | Path | Mapping[str, Any]
"""Your own network, a backbone's name, a model folder, or a teacher's keys as a recipe has them."""
type StudentChoice = Network | nn.Module
"""Your own network, with or without settings."""


@dataclass(frozen=True)
class Networks:
    """What the `teachers` and `student` arguments change."""

    recipe_keys: dict[str, Any] = field(default_factory=dict)
    teachers: dict[str, "Network"] = field(default_factory=dict)
    """By name."""
    student: "Network | None" = None

    @classmethod
    def of(cls, teachers: Sequence[TeacherChoice] | None, student: StudentChoice | None) -> "Networks":
        """Sort out the arguments. PyTorch is imported only if there are any."""
        keys: dict[str, Any] = {}
        by_name = {}
        if teachers is not None:
            if not isinstance(teachers, list | tuple):
                raise BadInput(f"`teachers` must be a list, and is a {type(teachers).__name__}. Write teachers=[...].")
            keys["teachers"] = []
            for teacher in teachers:
                if isinstance(teacher, str | Path):
                    keys["teachers"].append(_named_teacher(str(teacher)))
                elif isinstance(teacher, Mapping):
                    keys["teachers"].append(teacher)
                else:
                    network = _as_network(teacher)
                    keys["teachers"].append(settings := network.teacher_settings())
                    by_name[settings["name"]] = network
        if student is None:
            return cls(keys, by_name)
        network = _as_network(student)
        return cls(keys | {"student": network.student_settings()}, by_name, network)

    def teacher_source(self, name: str) -> "Source | None":
        """The source of the teacher of this name, if it is the caller's own network."""
        return self.teachers[name].source() if name in self.teachers else None

    def student_source(self) -> "Source | None":
        """The source of the student, if it is the caller's own network."""
        return self.student.source() if self.student else None


def _named_teacher(name: str) -> str | dict[str, str]:
    """A model folder teaches as it is. Every run calls its own `model`, so that one is named after the run."""
    if not is_model_folder(name):
        return name
    folder = Path(remote_name(name) or name).resolve()
    title = folder.parent.name if folder.name == MODEL else folder.name
    return {"name": re.sub("[.=]", "-", title), "backbone": name, "mode": "ready"}


def _as_network(choice: Any) -> "Network":
    from potstill.models.custom import Network

    return choice if isinstance(choice, Network) else Network(choice)
