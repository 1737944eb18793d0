import json

import openpyxl
import polars
import pytest

from potstill.config import DataSettings
from potstill.data.labels import label_text, read_labels
from potstill.data.tables import read_table
from potstill.errors import BadInput
from potstill.runtime.writing import write_csv

COLUMNS = {
    "path": ["a/1.jpg", "a\\2.jpg", "a/3.jpg", "a/4.jpg"],
    "listing": [17, None, 3, 3],
    "room": ["NA", "01", None, "=A1"],
    "tags": [["sky"], [], None, ["sea"]],
}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
FLAT = [row | {"tags": "?" if row["tags"] is None else "|".join(row["tags"]) or "-"} for row in ROWS]
FLAT[0]["tags"] = "sky|"


def write_workbook(path, sheets=1):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this file"])
    for _ in range(sheets):
        sheet = book.create_sheet()
        for row in (["Labels, March"], [], list(COLUMNS), *(list(row.values()) for row in FLAT), []):
            sheet.append(row)
        sheet["C7"].data_type = "s"
        sheet.merge_cells("B6:B7")
    book.save(path)


WRITERS = {
    "csv": lambda path: write_csv(path, list(COLUMNS), FLAT),
    "XLSX": write_workbook,
    "jsonl": lambda path: path.write_text("\r\n".join(map(json.dumps, ROWS)) + "\n\n", "utf-8-sig"),
    "parquet": lambda path: polars.DataFrame(
        COLUMNS | {"__index_level_0__": range(4)}, schema_overrides={"listing": float}
    ).write_parquet(path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_gives_the_same_labels(tmp_path, kind):
    WRITERS[kind](path := tmp_path / f"labels [1].{kind}")
    table = read_table(path)
    heads, targets, _ = read_labels(table, DataSettings(source=path, labels=["room", "tags"], empty="unknown"))
    assert table.paths == [tmp_path / f"a/{number}.jpg" for number in (1, 2, 3, 4)]
    assert (list(table.columns), table.columns["listing"]) == (["listing", "room", "tags"], ["17", "", "3", "3"])
    assert [[label_text(head, row) for row in targets[head.name]] for head in heads] == [
        ["NA", "01", "?", "=A1"],
        ["sky", "-", "?", "sea"],
    ]
    assert [head.kind for head in heads] == ["single", "multi"]


@pytest.mark.parametrize("kind", ["xlsx", "jsonl", "parquet"])
@pytest.mark.parametrize("content", [b"path,room\na.jpg,kitchen\n", b"", b"\xff\xfe\x00"])
def test_a_file_that_is_not_what_its_name_says_is_named(tmp_path, kind, content):
    (path := tmp_path / f"labels.{kind}").write_bytes(content)
    with pytest.raises(BadInput, match=f"labels.{kind}"):
        read_table(path)


def test_two_sheets_of_labels_are_ambiguous(tmp_path):
    write_workbook(tmp_path / "labels.xlsx", sheets=2)
    with pytest.raises(BadInput, match="several sheets: Sheet1, Sheet2"):
        read_table(tmp_path / "labels.xlsx")
