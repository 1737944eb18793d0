"""The model card."""

import shutil

import yaml

from potstill.artifact import CARD_FILE, EARLIER_CARD_FILE, SAMPLE_FILE, Artifact
from potstill.machine import cpu_name
from potstill.progress import say
from potstill.report.pages import render
from potstill.report.tables import parity_table, results_table
from potstill.runtime.opening import served_on_cpu


def write_card(artifact: Artifact) -> None:
    """Add the card to the artifact, unless that would lose someone's edits."""
    card = artifact.folder / CARD_FILE
    earlier = artifact.folder / EARLIER_CARD_FILE
    if card.exists() and not artifact.card_is_unedited():
        if artifact.manifest.card_sha256 or earlier.exists():
            say(f"{card} has been edited, so it is not brought up to date. Delete it to get a new one.")
            return
        shutil.copy2(card, earlier)
    artifact.write_card(_render(artifact))


def _render(artifact: Artifact) -> str:
    manifest = artifact.manifest
    return render(
        "imported_card.md.jinja" if manifest.is_imported else "card.md.jinja",
        manifest=manifest,
        model_id=artifact.id,
        served=served_on_cpu(artifact),
        cpu=cpu_name(),
        results=None if manifest.is_imported else results_table(manifest.results),
        parity=parity_table(manifest.variants),
        recipe=yaml.safe_dump(manifest.recipe, sort_keys=False, allow_unicode=True),
        sample_images=len(artifact.arrays(SAMPLE_FILE, "pixels")[0]) if artifact.has(SAMPLE_FILE) else 0,
    )
