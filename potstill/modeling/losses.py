"""Losses for one head. Cells that nobody labelled add nothing, to the loss or to its gradient."""

from torch import Tensor
from torch.nn import functional

from potstill.spec import Head


def hard_loss(head: Head, logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over the images that have a label."""
    known = targets >= 0
    wanted = targets.clamp(min=0).to(logits.dtype)
    if head.multi:
        losses = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none") * known
    else:
        losses = -wanted * logits.log_softmax(dim=1)
    return head.loss_scale * losses.sum() / known.any(dim=1).sum().clamp(min=1)


def soft_loss(head: Head, logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """T² times the KL divergence from the teacher's softened answer; per label for a multi-label head."""
    student, teacher = logits / temperature, teacher_logits / temperature
    if head.multi:
        pairs = [(functional.logsigmoid(sign * student), functional.logsigmoid(sign * teacher)) for sign in (1, -1)]
    else:
        pairs = [(student.log_softmax(dim=1), teacher.log_softmax(dim=1))]
    divergence = sum(functional.kl_div(own, other, log_target=True, reduction="batchmean") for own, other in pairs)
    return head.loss_scale * temperature**2 * divergence  # type: ignore[return-value]
