import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.utils.estimator_checks import check_estimator

from reliamatch.fewlabels import FewLabelClassifier, classifier, space
from reliamatch.fewlabels.choice import compare
from reliamatch.fewlabels.evidence import HeldOut
from reliamatch.fewlabels.folds import NEVER, deal_folds


def clusters(sizes, labeled, spread=3.0, width=64, seed=0):
    """Features around one centre for each class, their true classes, and the labels that a user would give."""
    truth = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).standard_normal((len(truth), width))
    place = np.concatenate([np.arange(size) for size in sizes])
    labels = np.where(place < np.broadcast_to(labeled, len(sizes))[truth], truth, -1)
    return (spread * np.eye(width)[truth] + noise + 1).astype(np.float32), truth, labels


def accuracy(model, features, truth, labels):
    return 100 * model.score(features[labels < 0], truth[labels < 0])


@pytest.mark.filterwarnings("ignore")
def test_it_is_a_scikit_learn_estimator():
    check_estimator(FewLabelClassifier())


def test_it_needs_no_torch():
    code = "import sys, reliamatch.fewlabels; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("kind", [list, pd.Series])
def test_named_classes_in_a_pipeline(kind):
    features, truth, labels = clusters([200] * 2, 4, spread=9)
    names = kind([["cat", "dog", -1][label] for label in labels])
    pipeline = make_pipeline(Normalizer(), FewLabelClassifier()).fit(features, names)
    assert list(pipeline.classes_) == ["cat", "dog"]
    assert list(pipeline.predict(features)) == [["cat", "dog"][label] for label in truth]


@pytest.mark.parametrize("sizes", [[200] * 4, [600, 200, 70, 30], [600, 40], [30] * 40])
def test_the_pool_helps_whatever_its_class_shares(sizes):
    features, truth, labels = clusters(sizes, 3, spread=3 if len(sizes) < 10 else 4.5)
    alone, chosen = (FewLabelClassifier(model).fit(features, labels) for model in ("labels", "auto"))
    assert (alone.model_, chosen.model_) == ("labels", "pool")
    assert accuracy(chosen, features, truth, labels) > accuracy(alone, features, truth, labels) + 1


@pytest.mark.parametrize("seed", range(3))
def test_a_small_pool_does_no_harm(seed):
    features, truth, labels = clusters([60] * 2, 4, spread=7, seed=seed)
    assert accuracy(FewLabelClassifier("pool").fit(features, labels), features, truth, labels) > 99


def test_the_model_is_linear_and_ignores_the_scale_of_the_features():
    features, _, labels = clusters([80] * 3, 5)
    model = FewLabelClassifier().fit(features, labels)
    probabilities = model.predict_proba(features)
    assert probabilities == pytest.approx(softmax(features @ model.coef_.T + model.intercept_, axis=1), abs=1e-4)
    for moved in features * 1e-6, features.astype(float) * 1e6 + 1e9:
        assert FewLabelClassifier().fit(moved, labels).predict_proba(moved) == pytest.approx(probabilities, abs=0.01)


def test_a_warm_start_reuses_the_space_only_for_the_same_features():
    features, truth, labels = clusters([80] * 3, 3)
    model = FewLabelClassifier(warm_start=True).fit(features, labels)
    first, labels[::10] = model.space_, truth[::10]
    assert model.fit(features, labels).space_ is first
    assert np.array_equal(model.coef_, FewLabelClassifier().fit(features, labels).coef_)
    assert model.fit(features[::-1], labels[::-1]).space_ is not first


def test_labels_outside_the_sample_of_a_large_pool_count(monkeypatch):
    monkeypatch.setattr(space, "MAX_ROWS", 150)
    features, truth, labels = clusters([1000] * 3, 3, spread=6)
    model = FewLabelClassifier("pool").fit(features, labels)
    assert len(model.space_.rows) == 150 and not np.isin(np.flatnonzero(labels >= 0), model.space_.rows).all()
    assert accuracy(model, features, truth, labels) > 99


def test_a_small_pool_is_not_used_and_the_reason_says_so():
    features, _, labels = clusters([3 + classifier.MIN_POOL - 1] * 10, 3)
    model = FewLabelClassifier().fit(features, labels)
    assert model.model_ == "labels" and f"from {10 * classifier.MIN_POOL} unlabeled" in model.reason_


@pytest.mark.parametrize(("lost", "wins"), [(0, True), (1, True), (15, False)])
def test_the_pool_is_dropped_only_on_evidence(lost, wins):
    rows, labels = np.arange(100), np.zeros(100, int)

    def held(mistakes):
        return HeldOut(rows, labels, rows, np.eye(2)[(rows < mistakes) * 1], np.array([100, 1]))

    choice = compare(held(20), held(20 + lost))
    assert (choice.rival_wins, choice.gain.value) == (wins, -lost)
    assert choice.gain.low < -lost < choice.gain.high


@pytest.mark.parametrize("sizes", [[100] * 5, [400, 100, 50, 30, 20]])
def test_the_interval_holds_the_accuracy_and_accepted_predictions_are_right(sizes):
    covered, accepted = 0, 0
    for seed in range(10):
        features, truth, labels = clusters(sizes, 10, width=16, seed=seed)
        model = FewLabelClassifier().fit(features, labels)
        covered += model.accuracy_.low <= accuracy(model, features, truth, labels) <= model.accuracy_.high
        assert model.accuracy_.high - model.accuracy_.low < 35
        sure = model.accept(features) & (labels < 0)
        assert (model.predict(features) == truth)[sure].sum() >= 0.9 * sure.sum()
        accepted += sure.mean()
    assert covered >= 9 and accepted / 10 > 0.4


def test_labeling_the_hardest_rows_does_not_lower_the_estimate():
    features, truth, labels = clusters([200] * 4, 8, width=16)
    before = FewLabelClassifier().fit(features, labels)
    hardest = before.predict_proba(features).max(axis=1).argsort()[:32]
    labels[hardest] = truth[hardest]
    after = FewLabelClassifier().fit(features, labels)
    assert 100 * after.held_out_["pool"].hits.mean() < after.accuracy_.low
    assert after.accuracy_.low < accuracy(after, features, truth, labels) < after.accuracy_.high


def test_a_higher_precision_accepts_less():
    features, truth, labels = clusters([500] * 3, 100, spread=2.5, width=16)
    shares = []
    for precision in 0.8, 0.95:
        model = FewLabelClassifier(precision=precision).fit(features, labels)
        sure = model.accept(features) & (labels < 0)
        assert (model.predict(features) == truth)[sure].mean() >= precision
        shares.append(sure.sum())
    assert shares[0] > shares[1] > 100


@pytest.mark.parametrize("labeled", [(20, 1), (50, 2), (2, 2), (1, 1)])
def test_too_few_labels_of_a_class_give_no_figure_and_no_acceptance(labeled):
    features, _, labels = clusters([200] * 2, labeled)
    model = FewLabelClassifier().fit(features, labels)
    assert model.accuracy_ is None and not model.accept(features).any()


def test_random_labels_are_estimated_at_chance():
    features, _, labels = clusters([150] * 2, 50, spread=0)
    model = FewLabelClassifier().fit(features, labels)
    assert model.accuracy_.low < 53 and model.accuracy_.value < 65 and not model.accept(features).any()


def test_wrong_labels_are_doubted():
    features, _, labels = clusters([100] * 4, 10, spread=6)
    labels[[0, 205]] = 1, 3
    assert sorted(FewLabelClassifier().fit(features, labels).doubted_) == [0, 205]


def shots(parts=60, each=5):
    """Several shots of each part. The class is a matter of the part alone, so new parts can only be guessed."""
    random, part = np.random.default_rng(0), np.arange(parts).repeat(each)
    features = random.standard_normal((parts, 64))[part] + 0.6 * random.standard_normal((len(part), 64))
    return features, np.where(part < parts // 3, part % 2, -1), part


@pytest.mark.parametrize("told", [True, False])
def test_shots_of_one_part_are_held_out_together(told):
    features, labels, part = shots()
    model = FewLabelClassifier().fit(features, labels, [f"part {number}" for number in part] if told else None)
    assert len(set(zip(part[labels >= 0], model.folds_[labels >= 0], strict=True))) == 20
    assert model.accuracy_.low < 55 and not model.accept(features).any()


def test_unrelated_rows_form_no_series_but_near_copies_do():
    features, _, labels = clusters([100] * 3, 20)
    features[1] = features[0] + 0.05
    groups = FewLabelClassifier().fit(features, labels).groups_
    assert len(set(groups[labels >= 0])) == 59 and groups[0] == groups[1]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=2, max_size=40), st.integers(0, 9))
def test_folds_keep_groups_whole_and_every_class_in_training(rows, seed):
    labels, groups = np.array(rows).T
    folds = deal_folds(labels, groups, 5, seed)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert all(set(labels[folds != fold]) == set(labels) for fold in set(folds) - {NEVER})


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(-1, 3), max_size=40), st.integers(1, 5), st.integers(0, 2), st.sampled_from(classifier.MODELS)
)
def test_any_small_input_gives_probabilities(labels, width, levels, model):
    labels = np.array([0, 1, *labels])
    features = np.random.default_rng(0).integers(0, levels + 1, (len(labels), width))
    fitted = FewLabelClassifier(model).fit(features, labels)
    assert fitted.predict_proba(features).sum(axis=1) == pytest.approx(1)
    assert fitted.accuracy_ is None or 0 <= fitted.accuracy_.low <= fitted.accuracy_.high <= 100


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({}, [0, -1, -1, 0], "two classes"),
        ({}, [-1] * 4, "two classes"),
        ({"precision": 95}, [0, 1, 0, 1], "between 0 and 1"),
        ({"settings": {"penality": 1}}, [0, 1, 0, 1], "no setting 'penality'"),
        ({"model": "best"}, [0, 1, 0, 1], "auto, pool, labels"),
    ],
)
def test_bad_input_is_named(options, labels, message):
    with pytest.raises(ValueError, match=message):
        FewLabelClassifier(**options).fit(np.eye(4), labels)
