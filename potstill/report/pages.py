"""Templates, and pictures that travel inside a page."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from potstill.data.images import data_address, reduced_jpeg
from potstill.errors import UnreadableImage
from potstill.locations import Location
from potstill.report.tables import markdown_text, metric_name, percent, rate

_THUMBNAIL_SIZE = 192


@dataclass(frozen=True)
class Thumbnail:
    """A photo in a gallery, with the lines of its caption."""

    path: Location
    lines: list[str]
    white: float | None
    """The value that counts as white in an image of more than 8 bits."""

    @property
    def address(self) -> str | None:
        """The reduced photo as a `data:` address, or None if it cannot be read."""
        try:
            return data_address("image/jpeg", reduced_jpeg(self.path, _THUMBNAIL_SIZE, quality=70, white=self.white))
        except UnreadableImage:
            return None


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


def write_page(path: Path, template: str, **values: Any) -> None:
    """Write a rendered template. For a file of the user's, `path` comes from `Output.replacing`."""
    path.write_text(render(template, **values), "utf-8", errors="replace")
