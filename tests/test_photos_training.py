import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from reliamatch.photos import heads
from reliamatch.photos.estimate import NEVER, HeldOut, deal_folds, difference, near_copies, proportion
from reliamatch.photos.training import Comparison, Learner, train_frozen
from reliamatch.photos.verdicts import Exemplars, judge


def clusters(sizes, labeled, spread=3.0, width=64):
    """Features around one centre for each class, their true classes, and the labels that a user would give."""
    truth = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(truth), width, generator=torch.Generator().manual_seed(0))
    place = torch.cat([torch.arange(size) for size in sizes])
    return spread * torch.eye(width)[truth] + noise + 1, truth, torch.where(place < labeled, truth, -1)


def accuracy(head, features, truth):
    return (head.logits(features).argmax(dim=1) == truth).float().mean().item()


@pytest.mark.parametrize("sizes", [[200] * 4, [600, 200, 70, 30], [600, 40], [30] * 40])
def test_the_pool_helps_whatever_its_class_shares(sizes):
    features, truth, labels = clusters(sizes, labeled=3, spread=3 if len(sizes) < 10 else 4.5)
    learner = Learner(features, labels)
    alone, helped = (accuracy(train(labels), features, truth) for train in (learner.labels_only, learner.with_pool))
    assert helped > alone + 0.02


def test_the_labels_only_model_is_delivered_when_it_is_clearly_better(monkeypatch):
    features, truth, labels = clusters([100] * 3, labeled=20)
    monkeypatch.setattr(Learner, "with_pool", lambda self, labels: self.labels_only(labels).scaled(-1))
    head, comparison = train_frozen(features, labels)
    assert comparison.gain.high < 0 and not comparison.rival_wins
    assert accuracy(head, features, truth) > 0.85


@pytest.mark.parametrize(("unlabeled", "used"), [(19, False), (20, True)])
def test_a_pool_is_used_only_from_twenty_images_a_class(unlabeled, used):
    features, _, labels = clusters([3 + unlabeled] * 10, labeled=3)
    assert (train_frozen(features, labels)[1].rival is not None) == used


def test_one_lost_image_is_not_clearly_worse():
    rows, labels = torch.arange(40), torch.zeros(40, dtype=torch.long)
    right = torch.tensor([[1.0, 0.0]]).repeat(40, 1)
    one_wrong = torch.cat([right[1:], -right[:1]])
    assert Comparison(HeldOut(rows, labels, right), HeldOut(rows, labels, one_wrong)).rival_wins


def test_random_labels_are_estimated_at_chance_and_earn_no_confidence():
    features, _, labels = clusters([150] * 2, labeled=50, spread=0)
    head, comparison = train_frozen(features, labels)
    score = proportion(comparison.delivered.hits)
    assert score.low < 50 < score.high
    assert head.logits(features).softmax(dim=1).amax(dim=1).mean() < 0.7


def test_images_of_no_class_are_rejected_by_similarity():
    features, truth, labels = clusters([150, 150, 150, 30], labeled=8, spread=12)
    labels[truth == 3] = -1
    head, _ = train_frozen(features, labels)
    judged = judge(head, Exemplars.choose(head, features, labels, 0), features, list("abc"))
    assert (judged["status"][(truth < 3).numpy()] == "accepted").mean() > 0.7
    assert (judged["rejected_by"][(truth == 3).numpy()] == "similarity").mean() > 0.9


def test_a_large_pool_is_sampled_and_keeps_every_label():
    labels = torch.tensor([0, -1, -1, -1, 1, -1])
    rows = heads.training_rows(labels, torch.tensor([1, 2, 3, 5]), most=2, seed=0)
    assert labels[rows].tolist() == [0, 1, -1, -1]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=2, max_size=40), st.integers(0, 9))
def test_folds_keep_groups_whole_and_every_class_in_training(images, seed):
    labels, groups = torch.tensor(images).T
    groups = np.unique(groups, return_inverse=True)[1]
    folds = deal_folds(labels, groups, 5, seed)
    assert all(len(folds[groups == group].unique()) == 1 for group in groups)
    assert all(labels[folds != fold].unique().equal(labels.unique()) for fold in folds.unique() if fold != NEVER)


def test_near_copies_share_a_group():
    features = torch.randn(600, 64, generator=torch.Generator().manual_seed(0))
    groups = near_copies(torch.cat([features, features[[3, 550]] + 0.05]), torch.zeros(602, dtype=torch.long))
    assert (len(set(groups)), groups[600], groups[601]) == (600, groups[3], groups[550])


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=60))
def test_intervals(pairs):
    first, second = torch.tensor(pairs).T
    wilson = binomtest(int(first.sum()), len(first)).proportion_ci(method="wilson")
    assert proportion(first)[1:] == pytest.approx([100 * end for end in wilson], abs=0.01)
    gain, loss = difference(first, second), difference(second, first)
    assert gain.low <= gain.value <= gain.high and gain.low < gain.high
    assert (gain.value, gain.low) == pytest.approx((-loss.value, -loss.high))
