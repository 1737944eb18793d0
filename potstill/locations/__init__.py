"""Where files lie: on this machine, at a URL, or inside an archive."""

from potstill.locations.finding import as_text, files_under, is_url, locate, locate_in
from potstill.locations.virtual import Location, VirtualPath, is_hidden, local_copy, names_below

__all__ = [
    "Location",
    "VirtualPath",
    "as_text",
    "files_under",
    "is_hidden",
    "is_url",
    "local_copy",
    "locate",
    "locate_in",
    "names_below",
]
