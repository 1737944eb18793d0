"""Distil a ResNet-18 that you trained with torchvision into a small student.

python examples/torchvision_teacher.py photos/ resnet18.pt bathroom bedroom kitchen
"""

import sys

import torch
from torchvision.models import resnet18

import potstill

photos, weights, *classes = sys.argv[1:]

network = resnet18(num_classes=len(classes))
network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))

# With `classes`, in the order of its logits, the network teaches as it is. Without, it is a backbone to tune.
teacher = potstill.Network(network, classes=classes, size=224)

summary = potstill.run(photos, "runs/torchvision-teacher", teachers=[teacher])
print(summary["model"])
