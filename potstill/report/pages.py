"""The run's HTML report, and the model card."""

from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from potstill.artifact import CARD_FILE, SAMPLE_FILE, Artifact, Manifest
from potstill.report.tables import Table, markdown_text, parity_table, rate, results_table
from potstill.store import replacing


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("potstill.report"),
        autoescape=template.endswith(".html.jinja"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"md": markdown_text, "rate": rate}
    return environment.get_template(template).render(**values)


def write_report(path: Path, manifest: Manifest, summary: dict[str, Any]) -> None:
    shares = [
        [head, name, f"{share:.0%}"] for head, members in summary["ensemble"].items() for name, share in members.items()
    ]
    tables = [
        results_table(manifest.results),
        parity_table(manifest.variants),
        Table("The ensemble's members.", ["head", "teacher", "weight"], shares),
    ]
    with replacing(path) as partial:
        partial.write_text(render("report.html.jinja", manifest=manifest, summary=summary, tables=tables), "utf-8")


def write_card(artifact: Artifact) -> None:
    manifest = artifact.manifest
    text = render(
        "card.md.jinja",
        manifest=manifest,
        results=results_table(manifest.results),
        parity=parity_table(manifest.variants),
        recipe=yaml.safe_dump(manifest.recipe, sort_keys=False, allow_unicode=True),
        sample_images=len(artifact.arrays(SAMPLE_FILE, "pixels")[0]) if artifact.has(SAMPLE_FILE) else 0,
    )
    with replacing(artifact.folder / CARD_FILE) as partial:
        partial.write_text(text, "utf-8")
