"""Which files are images: by their names, or by their first bytes where a name does not say."""

import re
from pathlib import Path

from potstill.locations import Location
from potstill.locations.archives import Member

SUFFIXES = frozenset((".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif"))
SUFFIXES |= {".tif", ".tiff", ".gif", ".bmp", ".ppm", ".pgm"}

# Not worth opening: what lies beside each image, and what holds a photo only as a backup, a thumbnail or in part.
_OTHER_SUFFIXES = frozenset((".txt", ".json", ".xml", ".xmp", ".cls", ".npy", ".csv", ".parquet", ".mp4", ".mov"))
_OTHER_SUFFIXES |= {".zip", ".tar", ".gz", ".bak", ".thm", ".tmp", ".part", ".crdownload"}
_USUAL_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{1,3}")
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(avi[fs]|hei[cx]|mif1)", re.DOTALL)
# A camera's raw files start as TIFF does.
_WEAK_SIGNATURE = re.compile(rb"II\*\0|MM\0\*|BM....\0\0\0\0|P[56]\s+[#\d]", re.DOTALL)
_SIGNATURE_BYTES = 16
_LARGEST_MEMBER = 2**26


def is_image_name(name: str) -> bool:
    """Whether a name ends in the suffix of an image file, or has only a URL's parameters after one."""
    if "?" in name and name[name.rfind(".") :].lower() not in SUFFIXES:
        name = name.partition("?")[0]
    return name[name.rfind(".") :].lower() in SUFFIXES


def is_image_file(file: Location) -> bool:
    """Whether a file is an image. Downloads are often named `17` or `photo.php`."""
    if is_image_name(file.name):
        return True
    suffix = file.suffix.lower()
    if suffix in _OTHER_SUFFIXES or suffix.endswith("~"):
        return False
    has_suffix = bool(_USUAL_SUFFIX.fullmatch(suffix))
    if not isinstance(file, Path | Member):
        # A look would cost a download, so a file in a bucket goes by its name. Names such as LICENSE are no photos.
        return not has_suffix and not (file.name.isupper() and not any(map(str.isdigit, file.name)))
    start = _first_bytes(file)
    return bool(_SIGNATURE.match(start) or (not has_suffix and _WEAK_SIGNATURE.match(start)))


def _first_bytes(file: Path | Member) -> bytes:
    try:
        if isinstance(file, Member):
            return file.content(_LARGEST_MEMBER)[:_SIGNATURE_BYTES]
        if not file.is_file():  # Opening a named pipe would wait for ever.
            return b""
        with file.open("rb") as opened:
            return opened.read(_SIGNATURE_BYTES)
    except OSError:
        return b""
