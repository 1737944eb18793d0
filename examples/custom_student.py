"""Train a hand-written CNN as the student, one stage at a time.

python examples/custom_student.py photos/
"""

import sys

from torch import nn

import potstill


def block(inputs, outputs):
    """Halves the image's sides."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


# The network returns features. potstill averages them over the image, and adds a head for each label column.
cnn = nn.Sequential(block(3, 16), block(16, 32), block(32, 64), block(64, 128))
student = potstill.Network(cnn, size=64, epochs=10, learning_rate=0.003)

plan = potstill.prepare(sys.argv[1], student=student)
teachers = potstill.train_teachers(plan)
ensemble = potstill.build_ensemble(plan, teachers)
distilled = potstill.distill(plan, ensemble)
exported = potstill.export_student(plan, distilled.model, "runs/custom-student")

# The folder holds ONNX files, so whoever loads it needs neither this script nor PyTorch.
print(exported.folder)
