"""potstill from an empty store, with its defaults or with settings as KEY=VALUE."""

import os
import tempfile

from protocol import main

import potstill


def train(table, folder, *settings):
    with tempfile.TemporaryDirectory() as os.environ["POTSTILL_STORE"]:
        potstill.run(table, folder, overrides=settings)


def load(folder):
    predictor = potstill.load(folder)
    return lambda paths: [row["label"] for row in predictor.stream(paths)]


if __name__ == "__main__":
    main(train, load)
