"""A gate's result for the terminal, for a CI system's test view, and for a pull request."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

from potstill.data.holdout import describe_counts
from potstill.report.tables import Table, markdown_text, printable
from potstill.runtime.runner import RuntimeConfig

_IMAGES_IN_TERMINAL = 10
# GitHub cuts a comment at 65,536 characters.
_IMAGES_IN_MARKDOWN = 200
_SUITE = "potstill gate"
# How each kind of file starts, by which one that an earlier gate wrote is recognised.
JUNIT_SIGNATURE = f'name="{_SUITE}"'
MARKDOWN_SIGNATURE = "### Gate: "
_JUNIT_TAGS = {"fail": "failure", "undecided": "error"}


def gate_tables(result: Mapping[str, Any], most_images: int = _IMAGES_IN_TERMINAL) -> Iterator[Table]:
    """The first `most_images` answers that differ from the baseline's, if any do, and then the checks."""
    if changed := result["changed_images"]:
        columns = ["path", "head", "label", "baseline", "model"]
        title = f"{len(changed):,} changed answers"
        if len(changed) > most_images:
            title += f"; the first {most_images}, and all in --json"
        yield Table(title, columns, [[row[key] for key in columns] for row in changed[:most_images]])
    rows = [[check["name"], check["status"], check["detail"]] for check in result["checks"]]
    yield Table(f"Gate: {result['verdict'].upper()} ({_scope(result)})", ["check", "result", ""], rows)


def _scope(result: Mapping[str, Any]) -> str:
    """What was judged, and on how many images."""
    sides = [f"model {result['model_id']} with {RuntimeConfig(**result['setup'])}"]
    if result["baseline"]:
        sides.append(f"baseline {result['baseline_id']} with {RuntimeConfig(**result['baseline_setup'])}")
    return "; ".join([describe_counts(result), *sides])


def gate_markdown(result: Mapping[str, Any]) -> str:
    """A comment for a pull request: the checks, the changed answers and the notes."""
    tables = reversed(list(gate_tables(result, _IMAGES_IN_MARKDOWN)))
    parts = [f"### {markdown_text(table.title)}\n\n{table.markdown()}" for table in tables]
    return "\n\n".join([*parts, *map(markdown_text, result["notes"])]) + "\n"


def gate_junit(result: Mapping[str, Any]) -> str:
    """JUnit XML with a test case per check. The counts of images and the models' ids are its properties."""
    keys = ("model_id", "baseline_id", "images", "left_out_as_seen", "unreadable")
    properties = {key: result[key] for key in keys if result[key] is not None}
    return _junit(result["checks"], properties, "\n".join(map(printable, [_scope(result), *result["notes"]])))


def error_markdown(message: str) -> str:
    """The comment for a gate that stopped with this error before it had a verdict."""
    return f"{MARKDOWN_SIGNATURE}NO VERDICT\n\n{markdown_text(message)}\n"


def error_junit(message: str) -> str:
    """The JUnit XML for a gate that stopped with this error before it had a verdict."""
    return _junit([{"name": "gate", "status": "undecided", "detail": message}], {}, printable(message))


def _junit(checks: Sequence[Mapping[str, Any]], properties: Mapping[str, Any], output: str) -> str:
    statuses = [check["status"] for check in checks]
    counts = {"tests": len(statuses), "failures": statuses.count("fail"), "errors": statuses.count("undecided")}
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", {key: str(n) for key, n in counts.items()}, name=_SUITE)
    listed = ElementTree.SubElement(suite, "properties")
    for name, value in properties.items():
        ElementTree.SubElement(listed, "property", name=name, value=str(value))
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname="potstill.gate", name=printable(check["name"]))
        if check["status"] in _JUNIT_TAGS:
            ElementTree.SubElement(case, _JUNIT_TAGS[check["status"]], message=printable(check["detail"]))
        ElementTree.SubElement(case, "system-out").text = printable(check["detail"])
    ElementTree.SubElement(suite, "system-out").text = output
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"
