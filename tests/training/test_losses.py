import numpy as np
import ot
import pytest
import torch
from hypothesis import given, strategies
from torch.distributions import Bernoulli, Categorical, kl_divergence
from torch.nn import functional

from potstill.config import HeadFitting
from potstill.evaluation.balance import class_weights
from potstill.spec import Head
from potstill.training.losses import HeadLoss, transport_cost

SINGLE, MULTI = (Head(name="h", kind=kind, classes=tuple("abcd")) for kind in ("single", "multi"))


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize(("head", "targets"), [(SINGLE, [[0, 1, -1, 0], [-1] * 4]), (MULTI, [[1, -1, 0, 1], [-1] * 4])])
def test_unlabelled_cells_get_no_gradient(head, targets, smoothing):
    loss = HeadLoss(head, HeadFitting(label_smoothing=smoothing, transport_weight=0.5), costs=1 - np.eye(4, dtype="f"))
    logits, targets = torch.randn(2, 4, requires_grad=True), torch.tensor(targets)
    loss(logits, targets).backward()
    assert torch.equal(logits.grad != 0, targets >= 0)
    assert loss(logits, targets) == loss(logits[:1], targets[:1])
    assert loss(logits[1:], targets[1:]) == 0


def test_smoothing_and_class_weights_agree_with_pytorch():
    logits, labels = torch.randn(8, 4), torch.tensor([0, 0, 0, 0, 1, 1, 2, 3])
    targets = functional.one_hot(labels)
    smoothed = HeadLoss(SINGLE, HeadFitting(label_smoothing=0.2))(logits, targets)
    assert smoothed == pytest.approx(functional.cross_entropy(logits, labels, label_smoothing=0.2))
    weighted = HeadLoss(SINGLE, HeadFitting(), class_weights(targets.numpy()))(logits, targets)
    assert weighted == pytest.approx(functional.cross_entropy(logits, labels, torch.tensor([1.0, 2, 4, 4])))


@pytest.mark.parametrize(("head", "family"), [(SINGLE, Categorical), (MULTI, Bernoulli)])
def test_the_soft_loss_is_kl_times_the_temperature_squared(head, family):
    student, teacher = 3 * torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    expected = 9 * kl_divergence(family(logits=teacher / 3), family(logits=student / 3)).sum() * head.loss_scale
    assert HeadLoss(head, HeadFitting()).soft(student, teacher, 3).sum() == pytest.approx(expected.item(), rel=1e-4)


@given(strategies.integers(0, 10**6), strategies.sampled_from([0.05, 0.1, 1]))
def test_the_transport_cost_and_its_gradient_agree_with_pot(seed, blur):
    random = np.random.default_rng(seed)
    (answer, wanted), costs = random.dirichlet([2] * 5, 2), 0.5 * random.random((5, 5)) * (1 - np.eye(5))

    def by_pot(supply):
        return ot.solve(costs, supply, wanted, reg=blur, reg_type="KL", tol=1e-13, max_iter=10**5).value

    tensor = torch.tensor(answer[None], requires_grad=True)
    cost = transport_cost(tensor, torch.tensor(wanted[None]), torch.tensor(costs), blur)
    assert cost.item() == pytest.approx(by_pot(answer), abs=1e-3)
    cost.backward()
    step = 1e-5 * np.array([1, -1, 0, 0, 0])
    slope = (by_pot(answer + step) - by_pot(answer - step)) / 2e-5
    assert (tensor.grad[0, 0] - tensor.grad[0, 1]).item() == pytest.approx(slope, abs=0.02)


def test_with_a_one_hot_target_the_transport_cost_is_a_dot_product():
    costs = np.array([[0, 0.1, 0.9, 1], [0.2, 0, 1, 1], [0.8, 1, 0, 1], [0.7, 1, 1, 0]], np.float32)
    answers, targets = torch.tensor([[0.5, 0.3, 0.1, 0.1]]), torch.tensor([[1, 0, 0, 0]])
    moved = 0.3 * 0.2 + 0.1 * 0.8 + 0.1 * 0.7
    loss = HeadLoss(SINGLE, HeadFitting(transport_weight=0.25), costs=costs)(answers.log(), targets)
    assert loss == pytest.approx(0.75 * np.log(2) + 0.25 * moved)
    assert transport_cost(answers, targets.float(), torch.tensor(costs), 0.1) == pytest.approx(moved, abs=1e-5)
