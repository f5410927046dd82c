import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reliamatch import LabeledSet, Runtime, Settings
from reliamatch.engine.batches import Epochs, feeds
from reliamatch.engine.optimizers import Muon, Optimizer, rate_factor

CPU = Runtime.detect("cpu")


@given(st.integers(1, 20_000), st.integers(0, 3), st.floats(0, 1))
def test_each_epoch_sees_every_image_once_from_wherever_it_is_read(size, epoch, cut):
    whole = Epochs(size, CPU, 0).read(epoch * size, size)
    assert whole.sort().values.equal(torch.arange(size))
    start = min(int(cut * size), size - 1)
    assert Epochs(size, CPU, 0).read(epoch * size + start, size)[: size - start].equal(whole[start:])


def test_a_share_of_each_batch_is_truly_labeled_and_classes_weigh_the_same():
    labeled = LabeledSet(torch.arange(10), torch.tensor([0, 1, 0, 0, 0, 0, 0, 0, 1, 1]), given=2)
    given_part, pseudo = feeds(labeled, 2, Settings(batch_size=8, labeled_share=0.25), CPU, 0)
    assert given_part.draw(0, 4, 2)[0].sort().values.tolist() == [[0, 1]] * 4
    ids, targets, weights = pseudo.draw(0, 4, 2)
    assert targets.argmax(dim=2).equal(labeled.labels[ids])
    assert (targets * weights[..., None]).sum(dim=(0, 1)).tolist() == pytest.approx([12, 12])


def test_sgd_is_nesterov_with_weight_decay():
    weight = torch.tensor([1.0], requires_grad=True)
    optimizer = Optimizer([weight], Settings(learning_rate=0.1, momentum=0.5, weight_decay=1.0), CPU)
    optimizer.step(weight.sum(), torch.tensor(1.0), None)  # gradient 2, velocity 2, step 0.1 * (2 + 1)
    assert weight.item() == pytest.approx(0.7)
    optimizer.step(weight.sum(), torch.tensor(0.5), None)  # gradient 1.7, velocity 2.7, step 0.05 * (1.7 + 1.35)
    assert weight.item() == pytest.approx(0.5475)


def test_the_head_can_have_a_larger_rate():
    body, head = (torch.tensor([1.0], requires_grad=True) for _ in range(2))
    settings = Settings(optimizer="adamw", learning_rate=0.01, head_rate=10, weight_decay=0)
    Optimizer([body, head], settings, CPU, [head]).step(body + head, torch.tensor(0.5), None)
    assert [body.item(), head.item()] == pytest.approx([0.995, 0.95])


@pytest.mark.parametrize("size", [0.01, 0.3])
def test_a_relative_rate_follows_the_size_of_the_weights_but_not_in_the_head(size):
    body, head = torch.tensor([[-size, 0, size]], requires_grad=True), torch.full((1, 2), 9.0, requires_grad=True)
    settings = Settings(optimizer="adamw", learning_rate=0.01, head_rate=10, relative_rate=0.2, weight_decay=0)
    Optimizer([body, head], settings, CPU, [head]).step(body.sum() + head.sum(), torch.tensor(0.5), None)
    assert [body[0, 1].item(), head[0, 0].item()] == pytest.approx([-0.1 * size, 8.95])


def test_the_schedule():
    progress = torch.tensor([0, 0.05, 0.5, 1])
    assert rate_factor(progress, Settings()).tolist() == pytest.approx([1, 0.993844, 0.5, 0], abs=1e-6)
    assert rate_factor(progress, Settings(schedule="linear", warmup=0.1)).tolist() == pytest.approx([0, 0.475, 0.5, 0])


def test_muon_steps_along_the_orthogonalized_gradient_whatever_the_padding():
    torch.manual_seed(0)
    weights = [torch.randn(6, inputs, 3, 3).contiguous(memory_format=torch.channels_last) for inputs in (4, 9)]
    before = [6**0.5 * weight / weight.norm() for weight in weights]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    Muon(weights, 0.9, half_precision=False).step(torch.tensor(0.1))
    for old, new in zip(before, weights, strict=True):
        left, _, right = torch.linalg.svd(new.grad.flatten(1), full_matrices=False)
        assert ((old - new).flatten(1) / 0.1 - left @ right).norm() < 0.35 * 6**0.5
