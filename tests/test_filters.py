"""Each equation against an example small enough to work out on paper, then properties of `select`."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import tensor

from reliamatch import Evidence, FilterSettings, ReliaMatchError, Selection, extras, filters, select

LABELED = tensor([[3.0, 4.0], [3.0, -4.0], [5.0, 12.0], [-5.0, 12.0]])
LABELS = tensor([0, 0, 1, 1])
ANCHORS = tensor([[3.0, 0.0], [0.0, 12.0]])
# Pool images: far from both anchors; anchor and classifier disagree; not confident; good, twice.
EXAMPLE = Evidence(
    ids=tensor([10, 11, 12, 13, 14]),
    features=tensor([[-4.0, -3.0], [4.0, 3.0], [3.0, 4.0], [1.0, 0.0], [0.0, 2.0]]),
    probabilities=tensor([[0.99, 0.01], [0.02, 0.98], [0.3, 0.7], [0.97, 0.03], [0.04, 0.96]]),
    labeled_features=LABELED,
    labels=LABELS,
)


def admitted(selection):
    return dict(
        zip(selection.ids[selection.admitted].tolist(), selection.labels[selection.admitted].tolist(), strict=True)
    )


def random_evidence(seed, pool=60, classes=4):
    generator = torch.Generator().manual_seed(seed)
    features, logits, labeled = (torch.randn(rows, classes, generator=generator) for rows in (pool, pool, 3 * classes))
    probabilities = (4 * features + logits).softmax(dim=1)
    labels = torch.arange(3 * classes) % classes
    return Evidence(torch.arange(pool), features, probabilities, labeled + 3 * torch.eye(classes)[labels], labels)


def test_eq2_anchors_are_class_means():
    assert filters.class_anchors(LABELED, LABELS, 2).equal(ANCHORS)


def test_eq3_cosine_similarity():
    similarity, labels = filters.nearest_anchor(EXAMPLE.features, ANCHORS)
    assert similarity.tolist() == approx([-0.6, 0.8, 0.8, 1, 1])
    assert labels.tolist() == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [3 / 5, 3 / 5]),
        ({"alpha": 0.5}, [3 / 10, 3 / 10]),
        ({"anchor_per_class": True}, [3 / 5, 12 / 13]),
        ({"anchor_quantile": 0.5}, [(3 / 5 + 12 / 13) / 2] * 2),
    ],
)
def test_eq4_similarity_threshold(changes, expected):
    assert filters.similarity_thresholds(LABELED, LABELS, ANCHORS, FilterSettings(**changes)).tolist() == approx(
        expected
    )


def test_eqs5_to_7_first_round_is_over_the_survivors_of_filter_1():
    thresholds = select(EXAMPLE).thresholds
    mean = (0.98 + 0.7 + 0.97 + 0.96) / 4
    assert thresholds["mean_confidence"] == approx(mean)
    assert thresholds["confidence"] == 0.95
    assert select(EXAMPLE, FilterSettings(tau0=0.5)).thresholds["confidence"] == approx(1 / (1 + math.exp(-mean)))


def test_eq7_later_rounds_match_images_by_id():
    previous = Selection(tensor([1, 4, 6, 9]), tensor([0, 1, 1, 0]), tensor([0.99, 0.6, 0.1, 0.3]), {}, {})
    terms = filters.threshold_terms(tensor([4, 9]), tensor([1, 1]), tensor([0.9, 0.7]), previous)
    # One label changed, so the one-hot norm is sqrt(2). The confidences moved by 0.3 and 0.4.
    assert terms["label_change"] == approx(math.sqrt(2))
    assert terms["confidence_change"] == approx(0.5)
    expected = {"printed": 0.8 * math.sqrt(2) / 0.5, "capped": 0.95, "sigmoid": 0.689974, "described": 0.689974}
    for reading, value in expected.items():
        assert filters.confidence_threshold(terms, FilterSettings(threshold=reading)) == approx(value, rel=1e-5)


def test_the_described_threshold_rises_with_confidence_and_falls_when_labels_change():
    def threshold(confidence, changed):
        ids = torch.arange(10)
        previous = Selection(ids, (ids < changed).long(), torch.full((10,), 0.5), {}, {})
        terms = filters.threshold_terms(ids, torch.zeros(10), torch.full((10,), confidence), previous)
        return filters.confidence_threshold(terms, FilterSettings(threshold="described"))

    assert [threshold(0.9, 1), threshold(0.99, 1), threshold(0.9, 2)] == approx([0.81, 0.891, 0.72])


@given(st.integers(0, 10**6), st.sampled_from(["capped", "printed", "described", "sigmoid"]))
def test_the_extras_change_nothing_under_the_papers_settings(seed, reading):
    evidence, settings = random_evidence(seed), FilterSettings(threshold=reading, tau0=0.8)
    previous = select(random_evidence(seed + 1), settings)
    assert admitted(select(evidence, settings, previous)) == admitted(filters.select(evidence, settings, previous))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {13: 0, 14: 1}),
        ({"similarity_filter": False, "agreement_filter": False}, {10: 1, 11: 0, 13: 0, 14: 1}),
        ({"agreement_filter": False}, {11: 0, 13: 0, 14: 1}),
        ({"confidence_filter": False}, {12: 1, 13: 0, 14: 1}),
        ({"feature_filter": False}, {10: 0, 11: 1, 13: 0, 14: 1}),
        ({"pseudo_label_filter": False}, {11: 0, 12: 1, 13: 0, 14: 1}),
        ({"feature_filter": False, "pseudo_label_filter": False}, {10: 0, 11: 1, 12: 1, 13: 0, 14: 1}),
        ({"count_matched": True}, {10: 0, 11: 1}),
        ({"feature_filter": False, "threshold": "pool-share", "first_share": 0.6}, {10: 0, 11: 1, 13: 0}),
        ({"feature_filter": False, "threshold": "class-share", "first_share": 0.6}, {10: 0, 11: 1, 14: 1}),
    ],
)
def test_eqs8_to_10_under_each_switch(changes, expected):
    assert admitted(select(EXAMPLE, FilterSettings(**changes))) == expected


def test_a_researchers_filter_comes_last_and_is_checked():
    def upright(features, probabilities, anchors):
        assert anchors.equal(ANCHORS)
        return features[:, 1] > 0

    selection = select(EXAMPLE, filters=[upright])
    assert list(selection.kept) == ["pool", "similarity", "agreement", "confidence", "upright"]
    assert admitted(selection) == {14: 1}
    with pytest.raises(ReliaMatchError, match="must return 5 bools"):
        select(EXAMPLE, filters=[lambda features, probabilities, anchors: probabilities[:, 0]])


@given(st.integers(0, 10**6), st.floats(0, 1), st.floats(0, 1))
def test_filters_only_remove_and_stricter_settings_admit_a_subset(seed, low, extra):
    evidence = random_evidence(seed)
    loose = select(evidence, FilterSettings(tau0=low, anchor_quantile=0))
    strict = select(evidence, FilterSettings(tau0=max(low, extra), anchor_quantile=0))
    masks = [*loose.kept.values(), strict.admitted]
    assert all(not (later & ~earlier).any() for earlier, later in itertools.pairwise(masks))


@given(st.integers(0, 10**6), st.integers(1, 70))
def test_chunking_and_feature_scale_change_nothing(seed, chunk):
    evidence = random_evidence(seed)
    scaled = Evidence(
        evidence.ids, 4 * evidence.features, evidence.probabilities, evidence.labeled_features / 2, evidence.labels
    )
    expected = admitted(select(evidence))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(filters, "CHUNK", chunk)
        assert admitted(select(scaled)) == expected


@given(st.integers(0, 10**6))
def test_alignment_reaches_the_labels_shares(seed):
    aligned = extras.align(random_evidence(seed).probabilities.sqrt(), tensor([0, 0, 0, 0, 1, 1, 2, 3]), passes=200)
    assert aligned.mean(dim=0).tolist() == approx([0.5, 0.25, 0.125, 0.125], abs=1e-3)


def test_a_long_tailed_pool_is_not_aligned():
    def pool(*counts):
        return torch.eye(4).repeat_interleave(tensor(counts), dim=0)

    assert extras.pool_resembles_labels(pool(90, 100, 110, 100), torch.arange(4), 0.3)
    assert not extras.pool_resembles_labels(pool(200, 70, 30, 10), torch.arange(4), 0.3)
