"""Writes docs/recipe.md, docs/policy.md and docs/api.md from the code: python docs/generate_reference.py"""

import json
from pathlib import Path

import griffe
from pydantic_core import to_jsonable_python

import potstill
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
API_INTRODUCTION = """# Python API reference

Import the functions, classes, errors and results below from `potstill`. Nothing else is public, and the modules inside
the package may move in any release. Results are plain dicts, typed with `TypedDict`, and the last section describes the
dicts within them. [Using potstill from Python](python.md) is the guide, and the [recipe reference](recipe.md) has the
keys of a `Recipe`.
"""
LINE_LENGTH = 120
# Users get every other class from a function.
CONSTRUCTED_BY_USERS = ("Network",)
# These have no underscore only because potstill's own packages call them.
INTERNAL_METHODS = {
    "Network": ("source", "student_settings", "teacher_settings"),
    "Plan": ("recipe_with",),
    "Predictor": ("label_all", "label_batch", "score"),
    "Recipe": ("only",),
    "TrainedModel": ("features", "with_output", "with_rules", "with_weights"),
}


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


def is_typed_dict(item):
    return item.is_class and any(
        str(base) == "TypedDict" for ancestor in (item, *item.mro()) for base in ancestor.bases
    )


def is_error(item):
    return item.is_class and any(ancestor.name == "PotstillError" for ancestor in (item, *item.mro()))


def docstring(item):
    return item.docstring.value if item.docstring else ""


def attributes(item):
    """A class's documented attributes and properties, the inherited ones first."""
    if item.name == "Recipe":
        return []  # Its keys have their own page.
    by_name = {}
    for ancestor in (*reversed(item.mro()), item):
        by_name |= ancestor.attributes
    public = [member for name, member in by_name.items() if not name.startswith("_")]
    return [member for member in public if member.docstring or is_typed_dict(item)]


def methods(item):
    internal = INTERNAL_METHODS.get(item.name, ())
    return [member for name, member in item.functions.items() if not name.startswith("_") and name not in internal]


def signature(name, function):
    parameters, is_keyword_only = [], False
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}.get(parameter.kind)
        if parameter.kind is griffe.ParameterKind.keyword_only and not is_keyword_only:
            parameters.append("*")
        is_keyword_only = parameter.kind in (griffe.ParameterKind.keyword_only, griffe.ParameterKind.var_positional)
        default = f" = {parameter.default}" if parameter.default is not None and not stars else ""
        parameters.append(f"{stars or ''}{parameter.name}: {parameter.annotation}{default}")
    returns = "" if function.name == "__init__" else f" -> {function.returns}"
    text = f"{name}({', '.join(parameters)}){returns}"
    if len(text) > LINE_LENGTH:
        text = "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){returns}"])
    return f"```python\n{text}\n```"


def table_row(*cells):
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def entry(item):
    """The paragraphs that describe one function, class or type alias."""
    heading = f"### `{item.name}`"
    if item.is_function:
        return [heading, signature(item.name, item), docstring(item)]
    if item.is_attribute or item.is_type_alias:
        meaning = str(item.value).removeprefix("'").removesuffix("'")
        return [heading, f"```python\n{item.name} = {meaning}\n```", docstring(item)]
    paragraphs = [heading]
    if item.name in CONSTRUCTED_BY_USERS:
        paragraphs.append(signature(item.name, item["__init__"]))
    paragraphs.append(docstring(item))
    if members := attributes(item):
        rows = [table_row(f"`{m.name}`", f"`{m.annotation}`" if m.annotation else "", docstring(m)) for m in members]
        header = table_row("Key" if is_typed_dict(item) else "Attribute", "Type", "Meaning")
        paragraphs.append("\n".join([header, "|---|---|---|", *rows]))
    for method in methods(item):
        name = f"{item.name}.{method.name}"
        paragraphs += [f"#### `{name}`", signature(name, method), docstring(method)]
    return paragraphs


def annotations(item):
    if item.is_function:
        return [*(parameter.annotation for parameter in item.parameters), item.returns]
    if item.is_attribute or item.is_type_alias:
        return [item.value]
    of_methods = [annotation for method in methods(item) for annotation in annotations(method)]
    return [*(member.annotation for member in attributes(item)), *of_methods]


def named_types(package, public):
    """The dicts and type aliases that the public names lead to, without being public themselves."""
    found, waiting = {item.path: item for item in public}, list(public)
    while waiting:
        for annotation in annotations(waiting.pop()):
            for part in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ():
                if not (isinstance(part, griffe.ExprName) and part.canonical_path.startswith("potstill.")):
                    continue
                item = package[part.canonical_path.removeprefix("potstill.")]
                item = item.final_target if item.is_alias else item
                if item.path not in found and (is_typed_dict(item) or item.is_attribute or item.is_type_alias):
                    found[item.path] = item
                    waiting.append(item)
    return sorted(list(found.values())[len(public) :], key=lambda item: item.name)


def api_reference():
    """Read from the source text, which alone has the docstrings of attributes, and needs no import of PyTorch."""
    package = griffe.load("potstill", search_paths=[Path(potstill.__file__).parents[1]], allow_inspection=False)
    public = [package[name].final_target for name in potstill.__all__]
    classes = [item for item in public if item.is_class]
    groups = {
        "Functions": [item for item in public if item.is_function],
        "Classes": [item for item in classes if not (is_typed_dict(item) or is_error(item))],
        "Errors": [item for item in classes if is_error(item)],
        "Results": [item for item in classes if is_typed_dict(item)],
        "Types within arguments and results": named_types(package, public),
    }
    paragraphs = []
    for title, items in groups.items():
        paragraphs += [f"## {title}", ", ".join(f"[`{item.name}`](#{item.name.lower()})" for item in items)]
        paragraphs += [paragraph for item in items for paragraph in entry(item)]
    return API_INTRODUCTION + "\n" + "\n\n".join(filter(None, paragraphs)) + "\n"


def pages():
    parts = {"recipe.md": (RECIPE_INTRODUCTION, Recipe), "policy.md": (POLICY_INTRODUCTION, Policy)}
    settings = {name: text + "\n".join(sections(schema, "", set())) + "\n" for name, (text, schema) in parts.items()}
    return settings | {"api.md": api_reference()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, "utf-8")
