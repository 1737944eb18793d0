"""Templates, and pictures that travel inside a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from potstill.data.image_names import SUFFIXES
from potstill.data.images import data_address, reduced_jpeg
from potstill.errors import UnreadableImage
from potstill.locations import Location
from potstill.report.tables import markdown_text, metric_name, percent, rate

_THUMBNAIL_SIZE = 256


@dataclass(frozen=True)
class Thumbnail:
    """A photo in a gallery, with the lines of its caption."""

    path: Location
    name: str
    lines: list[str]
    white: float | None
    """The value that counts as white in an image of more than 8 bits."""

    @property
    def address(self) -> str | None:
        """The reduced photo as a `data:` address, or None if it cannot be read."""
        return picture_address(self.path, _THUMBNAIL_SIZE, self.white)


def picture_address(path: Location, size: int, white: float | None) -> str | None:
    """A photo with no side over `size` as a `data:` address, or None if it cannot be read."""
    try:
        return data_address("image/jpeg", reduced_jpeg(path, size, quality=70, white=white))
    except UnreadableImage:
        return None


def short_names(paths: Sequence[Location]) -> list[str]:
    """The paths without the folders that they all begin with, so that different files keep different names."""
    texts = [str(path) for path in paths]
    shared = commonprefix(texts).rfind("/") + 1  # noqa: RUF071 (`commonpath` refuses a mix of paths and URLs)
    return [text[shared:] for text in texts]


def render(template: str, **values: Any) -> str:
    """The text of one of the package's templates, filled with these values. HTML templates escape them."""
    environment = Environment(
        loader=PackageLoader("potstill.report"),
        autoescape=template.endswith(".html.jinja"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"md": markdown_text, "rate": rate, "percent": percent, "metric": metric_name}
    return environment.get_template(template).render(**values)


def upload_page(tours: bool, needs_token: bool) -> str:
    """The server's page, on which people try the model on their photos."""
    return render("drop.html.jinja", tours=tours, needs_token=needs_token, suffixes=sorted(SUFFIXES))


def write_page(path: Path, template: str, **values: Any) -> None:
    """Write a rendered template. For a file of the user's, `path` comes from `Output.replacing`."""
    path.write_text(render(template, **values), "utf-8", errors="replace")
