"""The table with which a run shows what it took for classes."""

from collections.abc import Iterator

import numpy as np

from potstill.training.run_data import RunData

_SHOWN_AT_EACH_END = 4
_LONGEST_NAME = 40


def class_counts(data: RunData) -> Iterator[str]:
    """For each head, the lines that give its commonest and rarest classes with their images by split."""
    for head in data.catalog.heads:
        counts = np.stack([(part.targets[head.name] == 1).sum(axis=0) for part in (data.train, data.val, data.test)])
        order = np.argsort(-counts.sum(axis=0), kind="stable").tolist()
        hidden = len(order) - 2 * _SHOWN_AT_EACH_END
        if hidden > 1:
            del order[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END]
        rows: list[tuple[str, ...]] = [(head.name, "train", "val", "test")]
        rows += [(f"  {head.classes[at]}", *(f"{count:,}" for count in counts[:, at])) for at in order]
        names = ["".join(letter if letter.isprintable() else " " for letter in row[0][:_LONGEST_NAME]) for row in rows]
        width = max(map(len, names))
        lines = [
            name.ljust(width) + "".join(cell.rjust(9) for cell in row[1:])
            for name, row in zip(names, rows, strict=True)
        ]
        if hidden > 1:
            lines.insert(1 + _SHOWN_AT_EACH_END, f"  ({hidden:,} more classes)")
        yield from lines
