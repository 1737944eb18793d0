"""Writes docs/recipe.md and docs/policy.md from the schemas: python docs/generate_reference.py"""

import json
from pathlib import Path

from pydantic_core import to_jsonable_python

from potstill.config.files import section_schema
from potstill.config.policy import Policy
from potstill.config.recipe import DEFAULT_PARITY, ParityLimits, Recipe

RECIPE_INTRODUCTION = """# Recipe reference

A recipe is a YAML file with any of these keys, laid over a preset (`potstill/presets/`). Paths are relative to the
file. `--set KEY=VALUE` changes one key, as in `--set student.epochs=5` or `--set teachers.dinov2.mode=frozen`.
A list replaces the preset's list. `configs/` holds worked recipes, and a run's `recipe.yaml` repeats that run.
The defaults below apply where the preset sets nothing.
"""
POLICY_INTRODUCTION = """# Gate policy reference

The keys of `potstill gate --policy FILE`. Accuracy figures are shares from 0 to 1, or per cent as in `"2%"`.
`configs/gate-policy.yaml` is a worked example, and [Gating in CI](gating.md) says how each limit is judged.
"""


def sections(schema, title, done):
    done.add(schema)
    lines, inner = [f"\n## {title or 'Top level'}\n", "| Key | Default | Meaning |", "|---|---|---|"], []
    for name, field in schema.model_fields.items():
        section = section_schema(field.annotation)
        default = "" if section or field.is_required() else f"`{json.dumps(to_jsonable_python(field.default))}`"
        if schema is ParityLimits:
            default = ", ".join(f"{precision} `{limits[name]:g}`" for precision, limits in DEFAULT_PARITY.items())
        lines.append(f"| `{name}` | {default} | {' '.join((field.description or 'See below.').split())} |")
        if section and section not in done:
            inner += sections(section, f"{title}.{name}".lstrip("."), done)
    return lines + inner


def pages():
    parts = {"recipe.md": (RECIPE_INTRODUCTION, Recipe), "policy.md": (POLICY_INTRODUCTION, Policy)}
    return {name: text + "\n".join(sections(schema, "", set())) + "\n" for name, (text, schema) in parts.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, "utf-8")
