from collections import Counter

import potstill
from potstill.config.resolve import packaged_settings
from potstill.data.shapes import LABELLED, write_shapes
from tests.support import read_rows


def test_the_demos_shapes_are_even_repeatable_and_fit_its_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr("potstill.data.shapes.UNLABELLED", 20)
    monkeypatch.setitem(LABELLED, "test", 30)
    for name in ("one", "other"):
        write_shapes(tmp_path / name)
    one, other = ([path.read_bytes() for path in sorted(tmp_path.glob(f"{name}/*/*"))] for name in ("one", "other"))
    assert one == other
    assert len(set(one)) == 60 + 60 + 30 + 20
    rows = read_rows(tmp_path / "one/labels.csv")
    assert set(Counter((row["shape"], row["fill"]) for row in rows if row["split"] == "train").values()) == {2}
    recipe = potstill.Recipe.load(tmp_path / "one/labels.csv", preset="fast", overrides=packaged_settings("demo"))
    assert set(recipe.data.labels) < set(rows[0])
