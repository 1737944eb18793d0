"""Train the student to match the ensemble's logits, on photos changed by RandAugment.

python examples/custom_loss.py photos/
"""

import sys

from torch.nn.functional import mse_loss
from torchvision.transforms import v2

import potstill


def logit_matching(step: potstill.TrainingStep):
    """The squared distance from the ensemble's logits, in place of the usual KL divergence."""
    distance = sum(mse_loss(logits, step.teacher_logits[head]) for head, logits in step.logits.items())
    return step.label_loss + 0.1 * distance


transform = v2.Compose([v2.RandomHorizontalFlip(), v2.RandAugment(magnitude=5)])

summary = potstill.run(sys.argv[1], "runs/custom-loss", loss=logit_matching, transform=transform)
print(summary["model"])
