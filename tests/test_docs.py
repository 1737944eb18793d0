import ast
import inspect
import re
import shlex
import subprocess
import tomllib
from copy import deepcopy
from operator import attrgetter

import pytest
import typer

import potstill
from docs.generate_reference import pages
from potstill.cli.main import app
from potstill.config.files import read_yaml
from potstill.config.resolve import packaged_settings
from tests.support import ROOT, photo, read_rows, write_photos, write_rows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_references_match_the_code():
    for name, text in pages().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "run: python docs/generate_reference.py"


def test_the_api_reference_has_every_public_name():
    headings = re.findall(r"^### `(\w+)`$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert set(potstill.__all__) <= set(headings)


def test_the_architecture_page_names_real_paths_and_the_real_layers():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`(?:python )?([\w.-]*/[\w./-]*|[\w-]+\.(?:py|toml|yaml))`", text)
    assert "potstill/runtime/backends/table.py" in paths
    assert [path for path in paths if not (ROOT / path).exists()] == []

    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
    section = text.partition("## Layers")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE)
    assert [row.replace("`", "").replace(",", " |") for row in rows] == contracts[0]["layers"]


def test_the_python_guides_calls_fit_the_signatures():
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.DOTALL))
    calls = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
    calls = [call for call in calls if re.fullmatch(r"potstill[.\w]+", ast.unparse(call.func))]
    assert calls
    for call in calls:
        function = attrgetter(ast.unparse(call.func).removeprefix("potstill."))(potstill)
        inspect.signature(function).bind(*call.args, **{keyword.arg: keyword.value for keyword in call.keywords})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    text, commands = page.read_text("utf-8"), typer.main.get_command(app).commands
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for line in re.findall(r"^potstill ([a-z]+ (?:.*\\\n)*.*--.*)$", text, re.MULTILINE):
        name, *arguments = shlex.split(line.replace("\\\n", ""), comments=True)
        assert commands[name].make_context(name, arguments).params


def test_the_readmes_commands_and_code_run(recipe, tmp_path, cli, monkeypatch):
    """On made-up photos, with tiny backbones in place of the preset's."""
    tiny = {key: value for key, value in read_yaml(recipe).items() if key != "data"}
    monkeypatch.setattr(
        "potstill.config.resolve.packaged_settings",
        lambda name: deepcopy(tiny) if name in ("fast", "balanced") else packaged_settings(name),
    )
    monkeypatch.chdir(tmp_path)
    for first, name in ((0, "photos"), (2000, "new-photos")):
        rows = [
            row | {"room": row["colour"]}
            for row in read_rows(write_photos(tmp_path / name, 30 if first else 300, first))
        ]
        write_rows(tmp_path / name / "labels.csv", rows, ["path", "listing", "room"])
    photo(1).save("kitchen.jpg")
    text = (ROOT / "README.md").read_text("utf-8")
    for line in re.findall(r"^(?:echo|potstill (?!turns|serve)).*$", text, re.MULTILINE):
        if line.startswith("echo"):
            subprocess.run(line, shell=True, check=True)
        else:
            assert cli(*shlex.split(line, comments=True)[1:]).code == 0, line
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names := {})
    assert names["rows"][0]["room"] == "red"
