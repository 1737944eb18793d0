import re
import shlex

import pytest
import typer

from docs.generate_reference import pages
from potstill.cli.main import app
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_references_match_the_schemas():
    for name, text in pages().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "run: python docs/generate_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    text, commands = page.read_text("utf-8"), typer.main.get_command(app).commands
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for line in re.findall(r"^potstill ([a-z]+ (?:.*\\\n)*.*--.*)$", text, re.MULTILINE):
        name, *arguments = shlex.split(line.replace("\\\n", ""), comments=True)
        assert commands[name].make_context(name, arguments).params
