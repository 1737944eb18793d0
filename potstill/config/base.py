"""What all settings share."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator, SerializationInfo

from potstill.locations import Location, VirtualPath, locate

OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str | Path | VirtualPath | dict) else value)
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def read_per_cent(value: Any) -> Any:
    """A text such as `2%` as the share that it means. Anything else stays as it is."""
    if isinstance(value, str) and value.strip().endswith("%"):
        with suppress(ValueError):
            return float(value.strip()[:-1].replace(",", ".")) / 100
    return value


Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(read_per_cent)]


def _read_place(value: Any) -> Location:
    if not isinstance(value, str | os.PathLike | VirtualPath):
        raise ValueError("give a path or a URL")
    return locate(value)


def _write_place(place: Location, info: SerializationInfo) -> Any:
    """JSON is what goes to files, so it holds no credential. Python's values can be read again as they were."""
    if info.mode_is_json():
        return str(place)
    return place if isinstance(place, Path) else place.address


Place = Annotated[Location, PlainValidator(_read_place, json_schema_input_type=str), PlainSerializer(_write_place)]
"""A path or a URL."""


class Settings(BaseModel):
    """A section of a recipe or a policy. It is frozen, and refuses unknown keys."""

    # Defaults are validated so that 0 and 0.0 give one store key.
    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_default=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def only(self, part: type["Settings"]) -> dict[str, Any]:
        """The values that `part` declares: a store key must not change with settings that it does not depend on."""
        return self.model_dump(include=set(part.model_fields))
