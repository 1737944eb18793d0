import pytest

from potstill.config import DataSettings
from potstill.data.labels import read_labelled
from potstill.errors import BadInput
from potstill.spec import Head

CLEAN = "path,room\nimg/a.jpg,kitchen\nimg/b.jpg,NA\nimg/c.jpg,kitchen\n"


@pytest.fixture
def read(tmp_path):
    def call(text, heads=(), **options):
        (source := tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        table, read_heads, targets = read_labelled(DataSettings(source=source, **options), heads)
        return table.paths, {head.name: (head.kind, head.classes, targets[head.name].tolist()) for head in read_heads}

    return call


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Rooms, by hand;\n\n" + CLEAN.replace("\n", "\n,\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("path", "File name"),
        CLEAN.replace("path", " PATH").replace("c.jpg,kitchen", "c.jpg, kitchen "),
        ",path,room\n0,img/a.jpg,kitchen\n1,img/b.jpg,NA\n2,img/c.jpg,kitchen\n",
        CLEAN.replace("img/c", "path,room\nimg/c"),
    ],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(read, text):
    assert read(text) == read(CLEAN)
    assert read(text)[1] == {"room": ("single", ("kitchen", "NA"), [[1, 0], [0, 1], [1, 0]])}


def test_spellings_of_one_class_merge_into_the_commonest(read):
    assert read(CLEAN + "d.jpg,KITCHEN\n")[1]["room"][1] == ("kitchen", "NA")
    assert read("path,room\na.jpg,1\nb.jpg,1.0\nc.jpg,01\n")[1]["room"][1] == ("01", "1")


def test_cells_of_a_multi_label_head(read):
    text = "path,tags\na.jpg,sea|sun\nb.jpg,-\nc.jpg,?\nd.jpg,\ne.jpg,sun|?\n"
    rows = [[1, 1], [0, 0], [-1, -1], [0, 0], [-1, 1]]
    assert read(text, empty="none")[1]["tags"] == ("multi", ("sea", "sun"), rows)
    assert read(text, empty="unknown")[1]["tags"][2][3] == [-1, -1]
    with pytest.raises(BadInput, match=r"line 5.*--empty none"):
        read(text)


def test_an_empty_single_label_cell_is_not_labelled(read):
    assert read(CLEAN + "d.jpg,\ne.jpg,?\n")[1]["room"][2][3:] == [[-1, -1], [-1, -1]]


def test_flag_columns_make_one_head_in_which_a_single_cell_can_be_unknown(read):
    text = "path,sea,trees\na.jpg,1,?\nb.jpg,0,1\n"
    assert read(text)[1] == {"label": ("multi", ("sea", "trees"), [[1, -1], [0, 1]])}
    assert read(text, labels=["tags=trees,sea"])[1] == {"tags": ("multi", ("trees", "sea"), [[-1, 1], [1, 0]])}


def test_a_column_never_becomes_a_head_unasked(read):
    text = "path,listing,price,room\na.jpg,1,5,bath\nb.jpg,2,6,bath\n"
    with pytest.raises(BadInput, match=r"potstill run \S+ --group listing --label room"):
        read(text, group="listing")
    assert list(read(text, labels=["Room"])[1]) == ["Room"]


def test_with_a_model_at_hand_labels_are_matched_by_name(read):
    model = Head(name="label", kind="single", classes=("attic", "na", "Kitchen"))
    expected = ("single", ("attic", "na", "Kitchen", "yard"), [[0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    assert read(CLEAN + "d.jpg,yard\n", [model])[1] == {"label": expected}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        ("path,room\n", "no rows"),
        ("path,room,Room\na.jpg,x,y\n", "more than one column"),
        ("path,room\na.jpg,sea,sun\n", "line 2: 3 cells"),
        ("path,room\n,kitchen\n", "line 2"),
        ('path,room\na.jpg,"kitchen\nb.jpg,bath\n', "quote"),
        ("path,room\na.jpg,küche\n".encode("cp1252"), "UTF-8"),
        ("path,error\na.jpg,x\n", "name is taken"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)
