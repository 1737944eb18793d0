import ast
import inspect
import json
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack, contextmanager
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

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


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


@contextmanager
def served(arguments):
    """The address of a `potstill serve` command that runs on a free port."""
    command = [sys.executable, "-m", "potstill", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            announcement = next(line for line in server.stderr if line.startswith("Serving"))
            yield re.search(r"127\.0\.0\.1:\d+", announcement)[0]
        finally:
            server.terminate()


def run_commands(text, cli):
    """Run a page's shell commands in order, except those that install or build potstill."""
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    lines = re.findall(r"^(?:potstill|echo|cat|curl) .*$", script, re.MULTILINE)
    assert lines
    with ExitStack() as servers:
        for line in lines:
            program, *arguments = shlex.split(line, comments=True)
            if line.startswith("potstill serve"):
                address = servers.enter_context(served(arguments))
            elif program == "potstill":
                assert cli(*arguments).code == 0, line
            elif program == "curl":
                answer = subprocess.check_output(line.replace("127.0.0.1:8000", address), shell=True)
                assert json.loads(answer)["predictions"][0]["room"] == "red"
            else:
                subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("page", ["README.md", pytest.param("docs/tutorial.md", marks=pytest.mark.slow)])
def test_a_pages_commands_and_code_run(page, recipe, tmp_path, cli, monkeypatch):
    """On made-up photos, with tiny backbones in place of the preset's."""
    tiny = {key: value for key, value in read_yaml(recipe).items() if key != "data"}
    monkeypatch.setattr(
        "potstill.config.resolve.packaged_settings",
        lambda name: deepcopy(tiny) if name in ("fast", "balanced") else packaged_settings(name),
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for first, name in ((0, "photos"), (2000, "new-photos")):
        rows = [
            row | {"room": row["colour"]}
            for row in read_rows(write_photos(tmp_path / name, 30 if first else 300, first))
        ]
        write_rows(tmp_path / name / "labels.csv", rows, ["path", "listing", "room"])
    for path in ("kitchen.jpg", "new-photos/kitchen.jpg"):
        photo(1).save(path)
    text = (ROOT / page).read_text("utf-8")
    run_commands(text, cli)
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names := {})
    assert names["rows"][0]["room"] == "red"
