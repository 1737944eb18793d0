"""A model that learned from 12-bit images keeps their scale, wherever it decodes."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

import potstill
from tests.data.test_depth import tones


def write_exposures(folder, numbers):
    """12-bit images whose class is their brightness, which scaling each image or data set anew would erase."""
    for number in numbers:
        name, exposure = ("bright", 1) if number % 2 else ("dim", 0.2)
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray((tones(number, exposure) * 4095).astype(np.uint16)).save(folder / name / f"{number}.png")
    return folder


def test_a_model_keeps_the_scale_of_its_training_data(backbones, tmp_path):
    overrides = {
        "teachers": [{"name": "siglip", "backbone": str(backbones / "siglip")}],
        "student": {"backbone": str(backbones / "cnn"), "size": 32, "epochs": 1, "control_rates": []},
    }
    data = write_exposures(tmp_path / "data", range(60))
    potstill.run(data, tmp_path / "run", preset="fast", overrides=overrides, device="cpu")
    predictor = potstill.load(tmp_path / "run/model")
    deep, twin = predictor.predict([data / "bright/1.png", (tones(1) * 255).round().astype(np.uint8)])
    assert deep["label.bright"] == pytest.approx(twin["label.bright"], abs=0.02)
    assert predictor.spec.input.white == 4095

    # Dim images alone would suggest 1023, and look bright.
    new = write_exposures(tmp_path / "new", range(100, 120, 2))
    (new / "bright").mkdir()
    (new / "dim/100.png").rename(new / "bright/100.png")
    result = potstill.evaluate(tmp_path / "run/model", new, report=tmp_path / "report.html")
    assert "The value 4095 counts as white" in result["notes"][0]
    shown = re.findall(r"data:image/jpeg;base64,([^\"]+)", (tmp_path / "report.html").read_text())
    assert shown
    assert all(15 < np.asarray(Image.open(io.BytesIO(base64.b64decode(one)))).mean() < 40 for one in shown)
