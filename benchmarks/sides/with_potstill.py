"""potstill from an empty store, with its defaults or a recipe."""

import os
import tempfile

from protocol import main

import potstill


def train(table, folder, recipe=None):
    with tempfile.TemporaryDirectory() as os.environ["POTSTILL_STORE"]:
        potstill.run(recipe or table, folder, overrides={"data.source": table})


def load(folder):
    predictor = potstill.load(folder)
    return lambda paths: [row["label"] for row in predictor.stream(paths)]


if __name__ == "__main__":
    main(train, load)
