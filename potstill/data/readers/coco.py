"""COCO JSON, with the categories of an image's objects as its tags."""

from dataclasses import replace
from typing import Any

from potstill.data.readers.grid import Grid, ListsNoImages, objects_grid
from potstill.data.readers.table import LABEL_COLUMN, NOT_LABELLED
from potstill.errors import BadInput
from potstill.locations import Location


def is_coco(document: Any) -> bool:
    """Whether a JSON document has COCO's lists."""
    has_images = isinstance(document, dict) and isinstance(document.get("images"), list)
    return has_images and ("categories" in document or "annotations" in document)


def read_coco(source: Location, document: dict[str, Any]) -> Grid:
    """One row for each image. One without an annotation has no tag, unless the whole file has none."""
    if not document.get("categories"):
        raise ListsNoImages(f"{source} is COCO JSON without categories. Give the file of instances.")
    annotations = document.get("annotations") or []
    try:
        names = {str(category["id"]): str(category["name"]).replace("|", "/") for category in document["categories"]}
        if not all(category["name"] not in ("", None) for category in document["categories"]):
            raise KeyError("name")
        tags: dict[str, dict[str, None]] = {str(image["id"]): {} for image in document["images"]}
        if len(tags) < len(document["images"]):
            raise BadInput(f"{source} gives several images one id, so their annotations are mixed. Export it again.")
        for number, annotation in enumerate(annotations, 1):
            # A panoptic annotation holds all segments of its image.
            for part in annotation.get("segments_info", [annotation]):
                image, category = str(annotation["image_id"]), str(part["category_id"])
                if image not in tags or category not in names:
                    unknown = f"image {image}" if image not in tags else f"category {category}"
                    raise BadInput(f"{source}, annotation {number} is of {unknown}, which is not listed. Add it.")
                tags[image][names[category]] = None
        rows = [
            {
                "path": image.get("file_name") or image.get("coco_url") or image["file_name"],
                LABEL_COLUMN: list(tags[str(image["id"])]) if annotations else NOT_LABELLED,
            }
            for image in document["images"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"an entry has no {error}" if isinstance(error, KeyError) else "an entry is not an object"
        raise BadInput(f"{source} is not valid COCO JSON: {fault}. Export it again.") from error
    note = f"{source.name} is read as COCO: an image's tags are the categories of its objects."
    return replace(objects_grid(source, enumerate(rows, 1), "image"), literal=frozenset([LABEL_COLUMN]), notes=(note,))
