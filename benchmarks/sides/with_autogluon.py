"""AutoGluon's MultiModalPredictor with `medium_quality`, the preset that it offers for speed."""

import pandas
from autogluon.multimodal import MultiModalPredictor
from protocol import main


def train(table, folder):
    rows = pandas.read_csv(table)
    train_data, val_data = (rows[rows.split == split][["path", "label"]] for split in ("train", "val"))
    MultiModalPredictor(label="label", path=str(folder), presets="medium_quality").fit(train_data, tuning_data=val_data)


def load(folder):
    predictor = MultiModalPredictor.load(str(folder))
    return lambda paths: predictor.predict(pandas.DataFrame({"path": paths})).tolist()


if __name__ == "__main__":
    main(train, load)
