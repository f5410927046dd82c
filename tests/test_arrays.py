"""`reliamatch.fit` on arrays: labels come back as they were given, and an argument acts or is refused."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reliamatch
from reliamatch import ReliaMatchError, TrainingData

DARK = np.arange(24) % 2 == 0
IMAGES = (np.random.default_rng(0).integers(0, 60, (24, 8, 8)) + np.where(DARK, 0, 190)[:, None, None]).astype("uint8")
QUICK = {"budget": "demo", "device": "cpu", "images": 640, "rounds": 2, "batch_size": 16}


def partly(truth):
    return np.where(np.arange(len(truth)) < 8, truth.astype(int), -1).astype(truth.dtype)


@pytest.mark.parametrize(
    ("numbers", "kind", "classes", "expected"),
    [
        ((7, 3), "uint8", None, (7, 3)),
        ((1, 2), "int64", None, (1, 2)),
        ((0, 1), "int32", {1: "light", 0: "dark"}, ("dark", "light")),
        ((0, 1), "int64", np.array([1, 0]), (1, 0)),
    ],
)
def test_labels_come_back_as_they_were_given(tmp_path, cpu, numbers, kind, classes, expected):
    truth, answers = np.where(DARK, *numbers).astype(kind), np.where(DARK, *expected)
    model, history = reliamatch.fit(IMAGES, partly(truth), classes=classes, validation=(IMAGES, truth), **QUICK)
    assert history.rounds[-1].validation_error == 0
    model.save(tmp_path / "model.safetensors")
    for opened in model, reliamatch.load_model(tmp_path / "model.safetensors", cpu):
        assert opened.predict(IMAGES) == answers.tolist()
        assert {type(label) for label in opened.predict(IMAGES)} == {type(expected[0])}
        assert (opened.error(IMAGES, answers), opened.error(IMAGES[:4], [expected[0]] * 4)) == (0, 50)


def test_error_refuses_labels_that_it_cannot_score():
    model = reliamatch.Classifier("tiny_cnn", (1, 8, 8), (3, 7))
    assert model.error(IMAGES, torch.tensor(model.predict(IMAGES))) == 0
    for labels, message in ([0] * 24, "label 0 is none"), ([3], "24 images, but 1 labels"), ([[3]] * 24, "shape"):
        with pytest.raises(ReliaMatchError, match=message):
            model.error(IMAGES, labels)


@given(
    st.lists(st.integers(-1, 100), min_size=22, max_size=22),
    st.sampled_from(["uint8", "uint16", "uint32", "uint64", "int8", "int64"]),
)
def test_minus_one_is_unlabeled_in_every_integer_type(labels, kind):
    labels = np.array([0, 1, *labels])
    data = TrainingData.from_arrays(IMAGES, labels.astype(kind))
    assert [data.classes[index] if index >= 0 else -1 for index in data.labels.tolist()] == labels.tolist()


def test_255_beside_high_labels_is_asked_about():
    with pytest.raises(ReliaMatchError, match="could be a class"):
        TrainingData.from_arrays(IMAGES[:3], np.array([0, 254, 255], "uint8"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pool_imbalance": 20}, "pool_imbalance= cannot"),
        ({"labels": 10}, "labels= cannot"),
        ({"dataset": "svhn"}, "dataset= cannot"),
        ({"unlabeled_batch": 8}, "no loss on unlabeled"),
        ({"time_limit": 5}, "without checkpoints"),
        ({"classes": {"a": 0, "b": 1}}, "keys of classes"),
        ({"classes": {"a", "b"}}, "in the order"),
        ({"classes": "ab"}, "in the order"),
        ({"classes": ["a", "a"]}, "same name"),
        ({"validation": IMAGES}, "a pair"),
    ],
)
def test_an_argument_that_cannot_act_is_refused(arguments, message):
    with pytest.raises(ReliaMatchError, match=message):
        reliamatch.fit(IMAGES, partly(DARK.astype(int)), **QUICK | arguments)


def test_a_version_1_model_predicts_names_as_it_did(digits, cpu):
    model = reliamatch.load_model(Path(__file__).parent / "stored" / "model-1.safetensors", cpu)
    images, labels = (part[:100] for part in digits.test)
    assert (np.array(model.predict(images)) == labels.numpy().astype(str)).mean() > 0.6
