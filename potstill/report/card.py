"""The model card."""

import yaml

from potstill.artifact import CARD_FILE, SAMPLE_FILE, Artifact
from potstill.report.pages import write_page
from potstill.report.tables import parity_table, results_table


def write_card(artifact: Artifact) -> None:
    manifest = artifact.manifest
    write_page(
        artifact.folder / CARD_FILE,
        "card.md.jinja",
        manifest=manifest,
        results=results_table(manifest.results),
        parity=parity_table(manifest.variants),
        recipe=yaml.safe_dump(manifest.recipe, sort_keys=False, allow_unicode=True),
        sample_images=len(artifact.arrays(SAMPLE_FILE, "pixels")[0]) if artifact.has(SAMPLE_FILE) else 0,
    )
