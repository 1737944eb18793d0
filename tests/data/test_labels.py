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
        ("path,x\na.jpg,[{'name': 'sea'}]\n", "line 2: 'x' holds objects"),
        ("file,path\na.jpg,paved\nb.jpg,paved\n", "Rename it with --label NEW=path"),
        ("path,error\na.jpg,x\n", "name is taken"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


def column(*cells):
    return "path,x\n" + "".join(f'{at}.jpg,"{cell}"\n' for at, cell in enumerate(cells))


@pytest.mark.parametrize(
    "names",
    [
        ["living room", "dining room", "kitchen"],
        ["fresh apple", "fresh pear", "rotten apple", "rotten pear"],
        ["dog", "hot dog", "mask", "no mask"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["animal/cat", "animal/dog", "plant/fern"],
        ["(none)", "[a]", "b"],
        ["C", "C+", "C++"],
    ],
)
def test_names_with_spaces_and_punctuation_stay_whole(read, names):
    kind, classes, _ = read(column(*names))[1]["x"]
    assert (kind, set(classes)) == ("single", set(names))


def test_a_model_says_which_parts_are_tags(read):
    model = Head(name="x", kind="multi", classes=("sea", "sun", "living room"))
    assert read(column("sea sun", "living room"), [model])[1]["x"][2] == [[1, 1, 0], [0, 0, 1]]


def test_vectors_give_the_positions_of_their_ones(read):
    assert read(column("[0, 1, 0]", "[1, 0, 0]"))[1]["x"] == ("single", ("0", "1"), [[0, 1], [1, 0]])
    assert read(column("[0. 1. 1.]", "[0. 0. 0.]"))[1]["x"] == ("multi", ("1", "2"), [[1, 1], [0, 0]])


def test_missing_marks_are_not_labelled_and_numbers_have_one_spelling(read):
    found = read(column("#N/A", "nan", "NULL", "-1", "-1.0", "-1.00", "moss", "moss", "moss."))[1]["x"]
    assert found == ("single", ("-1", "moss"), [[-1, -1]] * 3 + [[1, 0]] * 3 + [[0, 1]] * 3)


def test_a_photo_counts_once_and_the_majority_of_its_rows_decides(read):
    paths, heads = read("path,x\na.jpg,p\nb.jpg,p\nc.jpg,q\na.jpg,q\n./b.jpg,q\nb.jpg,q\nc.jpg,\n")
    assert [path.name for path in paths] == ["a.jpg", "b.jpg", "c.jpg"]
    assert heads["x"] == ("single", ("p", "q"), [[-1, -1], [0, 1], [0, 1]])


def test_one_hot_columns_are_single_label_unless_asked_otherwise(read):
    text = "file,path,road\n" + "".join(f"{at}.jpg,{at % 2},{1 - at % 2}\n" for at in range(6)) + "z.jpg,nan,0\n"
    assert read(text)[1]["label"] == ("single", ("path", "road"), [[0, 1], [1, 0]] * 3 + [[-1, -1]])
    assert read(text, labels=["label:multi"])[1]["label"][0] == "multi"
    model = Head(name="way", kind="single", classes=("road", "path"))
    assert read(text, [model])[1]["way"][2][:2] == [[1, 0], [0, 1]]


def test_an_empty_list_has_no_tag(read):
    assert read(column("['a', 'b']", "[]", "('a',)"))[1]["x"] == ("multi", ("a", "b"), [[1, 1], [0, 0], [1, 0]])


@pytest.mark.parametrize("text", ["1,path\n2,living room\n", "1 living room\n2 path\n", "1,living room\n2.jpg,path\n"])
def test_the_first_row_of_a_list_of_ids_is_no_header(read, tmp_path, text):
    for number in (1, 2):
        (tmp_path / f"{number}.jpg").touch()
    paths, heads = read(text)
    assert ([path.name for path in paths], heads["label"][1]) == (["1.jpg", "2.jpg"], ("living room", "path"))


def test_a_note_may_run_over_two_lines(read):
    text = 'path,room,note\na.jpg,bath,"blurred,\nsee b.jpg"\nb.jpg,hall,\n'
    assert read(text, labels=["room"])[1]["room"][2] == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "text",
    [
        "my a.jpg living room\nb.jpg path\n",
        "path label\nmy a.jpg   living room\nb.jpg      path\n",
        "Rooms\n\nmy a.jpg,living room\nb.jpg,path\n",
        "living room;my a.jpg\npath;b.jpg\n",
        "foto|label\nmy a.jpg|living room\nb.jpg|path\n",
    ],
)
def test_lists_with_other_separators_or_no_header(read, text):
    paths, heads = read(text)
    assert [path.name for path in paths] == ["my a.jpg", "b.jpg"]
    assert heads == {"label": ("single", ("living room", "path"), [[1, 0], [0, 1]])}


@pytest.mark.parametrize(
    ("text", "listed"),
    [
        ("path,tag\na.jpg,sofa\na.jpg,lamp\na.jpg,rug\nb.jpg,lamp\nb.jpg,rug\n", [1, 1]),
        ("path,tag\na.jpg,sofa\na.jpg,lamp\na.jpg,sofa\nb.jpg,lamp\nb.jpg,rug\n", [2, 1]),
        ("path,room\na.jpg,hall\na.jpg,kitchen\na.jpg,hall\nb.jpg,kitchen\n", [3, 1]),
    ],
)
def test_a_photo_is_listed_once_by_its_rows_of_tags_and_once_by_each_other_row(text, listed, tmp_path):
    (source := tmp_path / "labels.csv").write_text(text)
    assert read_labelled(DataSettings(source=source))[0].merged == listed
