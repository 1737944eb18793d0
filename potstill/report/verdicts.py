"""A gate's result for the terminal, for a CI system's test view, and for a pull request."""

from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree import ElementTree

from potstill.report.tables import Table, markdown_text, printable
from potstill.runtime.runner import Setup

_IMAGES_IN_TERMINAL = 10
# GitHub cuts a comment at 65,536 characters.
_IMAGES_IN_MARKDOWN = 200
_JUNIT_TAGS = {"fail": "failure", "undecided": "error"}


def gate_tables(result: Mapping[str, Any], most_images: int = _IMAGES_IN_TERMINAL) -> Iterator[Table]:
    if changed := result["changed_images"]:
        columns = ["path", "head", "label", "baseline", "model"]
        shown = f"; the first {most_images}, and all in --json" * (len(changed) > most_images)
        yield Table(
            f"{len(changed):,} changed answers{shown}",
            columns,
            [[row[key] for key in columns] for row in changed[:most_images]],
        )
    rows = [[check["name"], check["status"], check["detail"]] for check in result["checks"]]
    scope = f"{result['images']:,} images, {result['left_out_as_seen']:,} left out as seen; {Setup(**result['setup'])}"
    yield Table(f"Gate: {result['verdict'].upper()} ({scope})", ["check", "result", ""], rows)


def gate_markdown(result: Mapping[str, Any]) -> str:
    tables = reversed(list(gate_tables(result, _IMAGES_IN_MARKDOWN)))
    parts = [f"### {markdown_text(table.title)}\n\n{table.markdown()}" for table in tables]
    return "\n\n".join([*parts, *map(markdown_text, result["notes"])]) + "\n"


def gate_junit(result: Mapping[str, Any]) -> str:
    statuses = [check["status"] for check in result["checks"]]
    counts = {"tests": len(statuses), "failures": statuses.count("fail"), "errors": statuses.count("undecided")}
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", {key: str(n) for key, n in counts.items()}, name="potstill gate"
    )
    for check in result["checks"]:
        case = ElementTree.SubElement(suite, "testcase", classname="potstill.gate", name=printable(check["name"]))
        if check["status"] in _JUNIT_TAGS:
            ElementTree.SubElement(case, _JUNIT_TAGS[check["status"]], message=printable(check["detail"]))
        ElementTree.SubElement(case, "system-out").text = printable(check["detail"])
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"
