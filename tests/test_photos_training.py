"""What `fit` learns and claims. test_fewlabels.py tests the learner itself."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from photo_files import album, picture, save_backbone

from reliamatch import ReliaMatchError, photos
from reliamatch.engine import supervisor
from reliamatch.engine.trainer import Trainer
from reliamatch.fewlabels import FewLabelClassifier
from reliamatch.photos import finetuning
from reliamatch.photos.training import as_head
from reliamatch.photos.verdicts import Exemplars, judge

CLASSES = {"true cat": "red", "=dog": "blue"}


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELIAMATCH_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    usual = {
        "backbone": save_backbone(tmp_path_factory.mktemp("backbone"), depth=1, global_pool="avg"),
        "image_size": 32,
    }
    return lambda *given, **options: photos.fit(*given, out=tmp_path_factory.mktemp("result"), **usual | options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return album(tmp_path_factory.mktemp("photos"), CLASSES, labeled=16, unlabeled=20)


@pytest.fixture(scope="module")
def result(root, fit):
    return fit(root, probabilities=True)


def test_images_of_no_class_are_rejected_by_similarity():
    truth = np.repeat(range(4), [150, 150, 150, 30])
    features = (12 * np.eye(64)[truth] + np.random.default_rng(0).standard_normal((480, 64)) + 1).astype(np.float32)
    labels = np.where((np.arange(480) % 150 < 12) & (truth < 3), truth, -1)
    fitted, features = FewLabelClassifier().fit(features, labels), torch.from_numpy(features)
    exemplars = Exemplars.choose(as_head(fitted), features, torch.from_numpy(labels), fitted.thresholds_, 0)
    judged = judge(as_head(fitted), exemplars, features, list("abc"))
    assert (judged["status"][truth < 3] == "accepted").mean() > 0.7
    assert (judged["rejected_by"][truth == 3] == "similarity").mean() > 0.9


def test_the_precision_decides_what_is_accepted_also_in_predict(root, result, fit):
    strict = fit(root, precision=0.999)
    assert "At least 90% of the accepted" in str(result) and "cannot show that 99.9%" in str(strict)
    assert (photos.predict(result.folder, root / "unlabeled")["status"] == "accepted").sum() > 30
    assert set(photos.predict(strict.folder, root / "unlabeled")["status"]) == {"review"}


def test_the_user_can_overrule_the_choice_of_model(root, result, fit):
    assert "Delivered model: with unlabeled images. The pool usually helps" in str(result)
    assert "Delivered model: labels only. You chose it over" in str(fit(root, model="labels"))


def test_a_class_with_too_few_labels_is_named_and_no_figure_is_given(tmp_path, fit):
    root = album(album(tmp_path, {"cat": "red"}, 20, 20), {"dog": "blue"}, 2, 20)
    result = fit(root)
    assert "Label more of 'dog'." in str(result) and "accepted" not in set(result.predictions["status"])
    stamp = json.loads((result.folder / "reliamatch.json").read_text())
    assert (stamp["expected_accuracy"], stamp["accuracy"], stamp["gain"]) == (None, {}, None)


def test_every_class_has_a_probability_column_that_is_never_read_as_a_correction(root, result):
    columns = ["probability: =dog", "probability: true cat"]
    for table in result.predictions, photos.predict(result.folder, root, probabilities=True):
        pool = table[table["path"].str.startswith("unlabeled/")]
        assert list(table.columns[-2:]) == columns and table[columns].sum(axis=1).to_numpy() == pytest.approx(1)
        assert pool[columns].max(axis=1).to_numpy() == pytest.approx(pool["confidence"], abs=1e-6)
    assert photos.check(root, result.folder / "predictions.csv").counts == {"=dog": 16, "true cat": 16}


@pytest.mark.parametrize("by", ["column", "pattern"])
def test_groups_come_from_a_column_or_a_pattern(root, fit, by):
    rows = [(f"{name}/{n}.png", name, f"{name} {n}"[: len(name) + 2]) for name in CLASSES for n in range(16)]
    table = pd.DataFrame(rows, columns=["file", "label", "Part"])  # 1 and 10 to 15 are one part
    options = {"group_column": "part"} if by == "column" else {"group_pattern": r"^([^u].*)/(\d)"}
    assert "The 32 labels are in 20 groups" in str(fit(root, table, **options))
    with pytest.raises(ReliaMatchError, match=r"no group column 'site'\. It has 'file', 'label', 'Part'"):
        fit(root, table, group_column="site")


def test_evaluate_scores_only_labels_that_the_model_has_not_seen(root, result, tmp_path):
    shown = [("True Cat", "red"), ("True Cat", "red"), ("True Cat", "blue"), ("=dog", "blue"), ("fox", "red")]
    for seed, (name, colour) in enumerate(shown):
        picture(tmp_path / name / f"{seed}.png", colour, 100 + seed)
    shutil.copy(root / "=dog/0.png", tmp_path / "=dog/renamed.png")
    shutil.copy(tmp_path / "=dog/3.png", tmp_path / "=dog/copy.png")
    scores = photos.evaluate(result.folder, tmp_path)
    assert scores.accuracy.value == 60
    assert scores.recall["recall"].round().to_dict() == {"=dog": 100, "fox": 0, "true cat": 67}
    assert scores.confusion.to_numpy().tolist() == [[1, 0, 0], [0, 0, 1], [1, 0, 2]]
    assert "3 of the 5 accepted labels are right" in str(scores)
    assert "trained on their labels: 1." in str(scores) and "always scored as wrong: 'fox'" in str(scores)


@pytest.mark.parametrize(("folder", "message"), [("", "was not trained on"), ("unlabeled", "has a label to score")])
def test_evaluate_refuses_what_it_cannot_score(root, result, folder, message):
    with pytest.raises(ReliaMatchError, match=message):
        photos.evaluate(result.folder, root / folder)


@pytest.fixture(scope="module")
def tune(tmp_path_factory, fit):
    root = album(tmp_path_factory.mktemp("few"), CLASSES, labeled=3, unlabeled=2)
    backbone = save_backbone(tmp_path_factory.mktemp("cnn"), "test_resnet")
    return backbone, lambda **options: fit(root, backbone=backbone, steps=20, flip=False, colour=False, **options)


def test_finetuning_trains_the_last_layers_without_held_out_images(tune, monkeypatch):
    (backbone, fit), loops, loop = tune, [], finetuning.Loop
    monkeypatch.setattr(finetuning, "Loop", lambda *args, **options: loops.append(args) or loop(*args, **options))
    result = fit(model="finetuned")
    assert [len(data.images) for data, _ in loops] == [4, 4, 4, 6]
    assert not any(settings.flip or settings.colour for _, settings in loops)
    again = photos.predict(result.folder, result.inventory.root / "unlabeled")
    assert list(again["label"]) == ["=dog", "=dog", "true cat", "true cat"]
    assert list(again["confidence"]) == pytest.approx(list(result.predictions["confidence"][-4:]), abs=1e-4)
    before, after = (timm.create_model(f"local-dir:{path}", True) for path in (backbone, result.folder / "model"))
    assert before.conv1[0].weight.equal(after.conv1[0].weight)
    assert not before.layer4[0].conv1.weight.equal(after.layer4[0].conv1.weight)
    assert before.layer4[0].bn1.running_mean.equal(after.layer4[0].bn1.running_mean)


def test_finetuning_that_does_no_better_is_not_delivered(tune):
    result = tune[1](finetune=True)
    assert result.outcome.delivered == "labels only" and "Fine-tuning did no better" in str(result)


def test_interrupted_finetuning_resumes_to_the_same_model(tune, cache, monkeypatch):
    blocks, block = [], Trainer._block

    def interrupt_the_last_run(self, *arguments):
        blocks.append(len(arguments[-1]))
        if len(blocks) == 15:
            raise KeyboardInterrupt
        return block(self, *arguments)

    monkeypatch.setattr("reliamatch.engine.trainer.MAX_BLOCK_STEPS", 5)
    whole = tune[1](model="finetuned")
    monkeypatch.setattr(supervisor, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Trainer, "_block", interrupt_the_last_run)
    with pytest.raises(KeyboardInterrupt):
        tune[1](model="finetuned")
    resumed = tune[1](model="finetuned")
    assert sum(blocks) == 4 * 20 + 5  # only the interrupted block was repeated
    weights = [(result.folder / "model/model.safetensors").read_bytes() for result in (whole, resumed)]
    assert weights[0] == weights[1] and not list((cache / "finetuning").iterdir())
