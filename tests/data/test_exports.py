"""What Label Studio, COCO and other tools write beside plain labels."""

import json

import pytest

from potstill.config import DataSettings
from potstill.data.labels import label_text, read_labelled
from potstill.errors import BadInput


def labels_in(path, content, **options):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    table, heads, targets = read_labelled(DataSettings(source=path, **options))
    names = [file.name for file in table.paths]
    return {
        head.name: dict(zip(names, (label_text(head, row) for row in targets[head.name]), strict=True))
        for head in heads
    }


def annotation(room=None, things=(), **more):
    boxes = [{"from_name": "things", "value": {"x": 1, "rectanglelabels": [name]}} for name in things]
    choice = [{"from_name": "room", "value": {"choices": [room]}}] if room else []
    note = {"from_name": "note", "value": {"text": ["dark"]}}
    return {"result": [*choice, *boxes, note, {"type": "relation", "from_id": "a", "to_id": "b"}], **more}


def test_label_studio_tasks(tmp_path):
    annotations = [
        [annotation("hall, upstairs", ["lamp", "lamp", "rug"])],
        [annotation("bath"), annotation("hall, upstairs", ground_truth=True)],
        [annotation("bath"), annotation("bath", ["rug"]), annotation("shed", ["rug"])],
        [annotation("bath"), annotation("shed")],
        [annotation("bath", was_cancelled=True)],
        [],
    ]
    tasks = [
        {"data": {"image": f"/{at}.jpg", "listing": 7}, "annotations": made} for at, made in enumerate(annotations)
    ]
    found = labels_in(tmp_path / "export.json", tasks, labels=["room", "things"], group="listing")
    assert list(found["room"].values()) == ["hall, upstairs", "hall, upstairs", "bath", "?", "?", "?"]
    assert list(found["things"].values()) == ["lamp|rug", "-", "rug", "-", "?", "?"]
    with pytest.raises(BadInput, match=r"could be labels: room, things\."):
        labels_in(tmp_path / "export.json", tasks)


def test_label_studio_json_min(tmp_path):
    cells = ["fern", {"choices": ["fern", "moss"]}, [{"taxonomy": [["tree", "oak"]]}], None]
    rows = [
        {"image": f"{at}.jpg", "id": at, "annotator": 1, "annotation_id": cell and at, "lead_time": 1.5, "plant": cell}
        for at, cell in enumerate(cells, 1)
    ]
    assert list(labels_in(tmp_path / "min.json", rows)["plant"].values()) == ["fern", "fern|moss", "tree > oak", "?"]


BOXES = ["a.jpg cat", "a.jpg cat", "a.jpg dog", "b.jpg dog", "b.jpg dog"]
COCO = {
    "images": [{"id": 5, "file_name": "a.jpg"}, {"id": 6, "file_name": "b.jpg"}],
    "categories": [{"id": 1, "name": "hot dog"}, {"id": 2, "name": "sky"}],
}


def test_coco_segments_are_tags_and_an_image_without_any_has_none(tmp_path):
    panoptic = {"image_id": 5, "file_name": "a.png", "segments_info": [{"category_id": 2}, {"category_id": 1}]}
    found = labels_in(tmp_path / "coco.json", COCO | {"annotations": [panoptic]})
    assert found == {"label": {"a.jpg": "hot dog|sky", "b.jpg": "-"}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"annotations": [{"image_id": 9, "category_id": 1}]}, "annotation 1 is of image 9"),
        ({"annotations": [{"image_id": 5, "category_id": 0}]}, "of category 0"),
        ({"annotations": [{"image_id": 5}]}, "no 'category_id'"),
        ({"images": [COCO["images"][0]] * 2}, "one id"),
        ({"categories": [{"id": 1, "name": None}]}, "no 'name'"),
    ],
)
def test_damaged_coco_is_refused(tmp_path, change, message):
    with pytest.raises(BadInput, match=message):
        labels_in(tmp_path / "coco.json", COCO | change)


def test_a_table_of_boxes_gives_tags(tmp_path):
    rows = "".join(f"{name},9,9,{kind},0,0,{at},1\n" for at, (name, kind) in enumerate(map(str.split, BOXES)))
    found = labels_in(tmp_path / "boxes.csv", f"filename,width,height,class,xmin,ymin,xmax,ymax\n{rows}")
    assert found == {"class": {"a.jpg": "cat|dog", "b.jpg": "dog"}}


@pytest.mark.parametrize(
    "document",
    [
        {"a.jpg": "cat", "b.jpg": "dog"},
        {"a.jpg": {"label": "cat"}, "b.jpg": {"label": "dog"}},
        {"cat": ["a.jpg"], "dog": ["b.jpg"]},
        {"train": [{"file": "a.jpg", "label": "cat"}], "test": [{"file": "b.jpg", "label": "dog"}]},
        {"label": {"a.jpg": "cat", "b.jpg": "dog"}},
        '{"path": "a.jpg", "label": "cat"}\n{"path": "b.jpg", "label": "dog"}\n',
    ],
)
def test_json_in_other_shapes(tmp_path, document):
    assert labels_in(tmp_path / "labels.json", document) == {"label": {"a.jpg": "cat", "b.jpg": "dog"}}


def test_a_json_key_with_two_labels_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"'a\.jpg' has two different values"):
        labels_in(tmp_path / "labels.json", '{"a.jpg": "cat", "a.jpg": "dog"}')
