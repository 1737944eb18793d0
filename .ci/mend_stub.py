"""Makes the stub that pybind11-stubgen writes for TensorRT valid Python, in place."""

import ast
import re
import sys
from pathlib import Path


def mended(signature):
    """The signature as it is, or a catch-all where it has no Python form, as with a parameter named `in`."""
    try:
        ast.parse(f"{signature[0].strip()} ...")
    except SyntaxError:
        return f"{signature[1]}(*args, **kwargs):"
    return signature[0]


stub = Path(sys.argv[1])
text = re.sub(r"^( *def \w+)\(.*:$", mended, stub.read_text(), flags=re.MULTILINE)
# Faults within the stub are not ours. The package around the extension adds __version__.
stub.write_text(f"# mypy: ignore-errors\n{text}\n__version__: str\n")
