"""A researcher's own data sets and methods, tuning, logs, and pretrained networks."""

import json
import sys

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision.datasets import ImageFolder

import reliamatch
from reliamatch import Classifier, ReliaMatchError, load_benchmark, read_records, recipe, register_dataset
from reliamatch.controls import control
from reliamatch.data.catalog import DATASETS
from reliamatch.experiments import frames, frozen, search, sources
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.queue import Queue
from reliamatch.experiments.run import benchmark_for
from reliamatch.experiments.table import caption
from reliamatch.experiments.targets import load, runs

TINY = {"budget": "demo", "seeds": 1, "devices": "cpu"}
MINE = """
import torch, reliamatch
from beside import SCALE

class Mine(reliamatch.Method):
    id = "mine"

    @classmethod
    def configure(cls, base):
        return base.replace(rounds=1, options={"weight": 1.0})

    def loss(self, net, batch):
        self.log("twice", 2 * batch.progress)
        return SCALE * self.options["weight"] * super().loss(net, batch)
"""


@pytest.fixture(autouse=True)
def registries(monkeypatch, tmp_path):
    monkeypatch.setattr(reliamatch.Method, "registry", reliamatch.methods())
    monkeypatch.setattr(sources, "LOADED", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("RELIAMATCH_CACHE", str(tmp_path / "cache"))
    before = dict(DATASETS)
    yield
    DATASETS.clear()
    DATASETS.update(before)


def pictures(count, seed=0):
    """Noise that is darker for class 0 than for class 1."""
    labels = np.arange(count) % 2
    noise = np.random.default_rng(seed).integers(0, 100, (count, 12, 12, 3))
    return (noise + 120 * labels[:, None, None, None]).astype(np.uint8), labels


def write(folder, count, seed=0):
    for number, (image, label) in enumerate(zip(*pictures(count, seed), strict=True)):
        (folder / ("dark", "light")[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / ("dark", "light")[label] / f"{number}.png")
    return folder


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "beside.py").write_text("SCALE = 1\n")
    (tmp_path / "my method.py").write_text(MINE)
    return f"{tmp_path / 'my method.py'}:Mine"


def test_a_folder_keeps_its_test_set_its_pool_and_no_copy_on_both_sides(tmp_path):
    root = tmp_path / "my photos"
    write(root / "train", 40), write(root / "test", 6, seed=1), write(root / "unlabeled", 4, seed=2)
    (root / "test" / "dark" / "copy.png").write_bytes((root / "train" / "dark" / "0.png").read_bytes())
    (root / "train" / "dark" / "empty.png").touch()
    (name,) = Parameters(datasets=str(root)).datasets
    benchmark = benchmark_for(recipe(dataset=name, image_size=16), tmp_path)
    assert (name, benchmark.data.classes, benchmark.test.images.shape) == (
        "my photos",
        ("dark", "light"),
        (6, 3, 16, 16),
    )
    assert {part: len(rows) for part, rows in benchmark.split.items()} == {"labeled": 20, "pool": 16, "validation": 8}
    assert (benchmark.true_labels == -1).sum() == 4
    assert (benchmark.test.images.float().mean(dim=(1, 2, 3)) > 110).long().equal(benchmark.test.labels)


def test_every_source_gives_the_same_data_and_every_seed_the_same_test_set(tmp_path):
    folder = ImageFolder(write(tmp_path / "folder", 50))
    images, labels = np.stack([np.asarray(image) for image, _ in folder]), np.array(folder.targets)
    np.savez(tmp_path / "file.npz", images=images, labels=labels[:, None], classes=folder.classes)
    register_dataset("a", folder), register_dataset("b", tmp_path / "file.npz")
    register_dataset("c", (images, labels), classes=folder.classes)
    assert len({load_benchmark(name).fingerprint for name in "abc"}) == 1
    first, second = load_benchmark("a", seed=0), load_benchmark("a", seed=1)
    assert first.test.images.equal(second.test.images) and len(first.test.labels) == 10
    assert first.fingerprint != second.fingerprint


def test_changed_images_never_get_an_old_run_back(tmp_path):
    before = recipe(dataset=register_dataset("photos", write(tmp_path / "photos", 30)))
    assert recipe(dataset=register_dataset("photos", tmp_path / "photos")) == before
    write(tmp_path / "photos", 1, seed=5)
    assert recipe(dataset=register_dataset("photos", tmp_path / "photos")) != before
    with pytest.raises(ReliaMatchError, match="has changed"):
        reliamatch.run(before, tmp_path)


def test_a_notebook_that_is_run_again_reads_its_folder_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "photos", 30)
    before = Parameters(datasets="photos").recipe("reliamatch", "photos")
    write(tmp_path / "photos", 1, seed=5)
    asked = Parameters(datasets="photos")
    assert asked.recipe("reliamatch", "photos") != before and asked.replace(seeds=2).can_send(before)


def test_bad_data_sets_are_refused(tmp_path, monkeypatch):
    images, labels = pictures(20)
    np.savez(tmp_path / "pickle.npz", images=np.array([{}]), labels=[0])
    np.savez(tmp_path / "names.npz", a=images)
    for arguments, message in [
        (["cifar10", (images, labels)], "built-in"),
        (["x", (images, labels[:5])], "needs one label"),
        (["x", (images, labels), (images, labels + 1)], "Every test image"),
        (["x", (images, labels / 2)], "must be integers"),
        (["x", tmp_path / "pickle.npz"], "readable .npz"),
        (["x", tmp_path / "names.npz"], "named images and labels"),
    ]:
        with pytest.raises(ReliaMatchError, match=message):
            register_dataset(*arguments)
    monkeypatch.setattr("reliamatch.own_data.scan", None)  # the refusal comes before any image is read
    with pytest.raises(ReliaMatchError, match=r"20 images of 100000 x 100000 pixels need 1,117.6 GiB"):
        register_dataset("x", write(tmp_path / "large", 20), image_size=100_000)


def test_her_method_trains_on_her_file_in_workers_and_is_logged(tmp_path, mine):
    np.savez(tmp_path / "noise.npz", **dict(zip(["x_train", "y_train"], pictures(60), strict=True)))
    chosen = {"methods": mine, "datasets": str(tmp_path / "noise.npz"), "settings": "images=640, options.weight=0.5"}
    asked = Parameters(**TINY | chosen, out=tmp_path / "out", workers=2, tensorboard=True)
    queue = Queue(runs(["table1"], asked), asked)
    queue.train()
    queue.check()
    (line,) = frames.own(load("table1").rows(asked), queue).itertuples()
    assert (line.row, line.data, line.settings.options) == ("mine", "noise at 12 pixels, 20 labels", {"weight": 0.5})
    assert line.record.shared_device and line.control_error >= 0
    (logs,) = (EventAccumulator(str(path)).Reload() for path in asked.out.glob("logs/*-mine-*"))
    assert [point.value for point in logs.Scalars("twice")] == pytest.approx(np.arange(10) / 5)
    assert [point.value for point in logs.Scalars("loss")] == pytest.approx(
        [p.loss for p in line.record.curve], abs=1e-4
    )


def test_fit_reports_the_share_of_the_pool_in_use(digits):
    seen = []
    changes = {"images": 1920, "rounds": 2, "method": "reliamatch-plus", "budget": "demo"}
    reliamatch.fit(digits.data.images, digits.data.labels, on_progress=seen.append, **changes)
    assert {(at.round, at.scalars["pool_share"]) for at in seen if at.scalars} == {(1, 0), (2, 1)}


def test_tuning_resumes_never_scores_the_test_set_and_hands_over_its_winner(tmp_path, mine, monkeypatch):
    def tuned(out, trials, deadline=float("inf")):
        return search.tune(asked.replace(out=tmp_path / out, trials=trials), "mine", "digits", deadline)

    space = "options.weight=0.01..2, optimizer=sgd|adamw, batch_size=16..32"
    asked = Parameters(**TINY, methods=mine, space=space, settings="images=640, curve_points=4")
    unbroken = tuned("unbroken", 7)
    assert unbroken.changes[0] == "none" and unbroken.changes.nunique() == 7
    tuned("broken", 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search, "run", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        tuned("broken", 7)
    assert tuned("broken", 7).equals(unbroken)
    assert {found.test_error for found in read_records(tmp_path / "broken" / "trials")} == {None}

    winner = asked.replace(out=tmp_path / "broken", tuned=True).recipe("mine", "digits")
    record = reliamatch.run(winner, tmp_path / "again", test=False)
    assert record.validation_error == unbroken.query("ended != 'pruned'").validation_error.min()
    monkeypatch.setattr("reliamatch.experiments.run.Loop", None)  # its saved model is scored, with no more training
    assert reliamatch.run(winner, tmp_path / "again").test_error > 0


def test_a_trial_that_falls_behind_is_pruned_and_cannot_win(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "RANDOM_TRIALS", 1)
    asked = Parameters(**TINY, space="learning_rate=1e-9..2e-9", settings="images=6400", trials=2, out=tmp_path)
    assert search.tune(asked, "supervised", "digits", float("inf")).ended.tolist() == ["the winner", "pruned"]
    assert len(read_records(tmp_path / "trials")) == 1


def test_a_pretrained_network_gets_a_gentle_optimizer_unless_one_is_chosen():
    settings = recipe("fixmatch", "cpu", backbone="resnet18", pretrained=True)
    assert (settings.optimizer, control(settings).head_rate, control(settings).pretrained) == ("adamw", 30, True)
    assert control(settings).relative_rate == settings.relative_rate > 0
    assert recipe("fixmatch", "cpu", pretrained=True, learning_rate=0.001).relative_rate == 0
    assert recipe("fixmatch", "cpu", pretrained=True, optimizer="sgd").learning_rate == 0.1


def test_the_frozen_budget_embeds_once_learns_and_says_pretrained(tmp_path, monkeypatch):
    torch.manual_seed(0)
    (backbone := tmp_path / "backbone").mkdir()
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), backbone / "model.safetensors")
    described = {"input_size": [3, 16, 16], "mean": [0.5] * 3, "std": [0.5] * 3}
    (backbone / "config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": described}))
    register_dataset("arrays", pictures(80)), register_dataset("folder", write(tmp_path / "folder", 80))
    asked = Parameters(**TINY | {"budget": "frozen"}, datasets="arrays,folder", out=tmp_path, data=tmp_path)
    asked = asked.replace(settings={"features": str(backbone), "images": 10_240})
    queue = Queue(runs(["table1"], asked), asked)
    queue.train()
    found = frames.own(load("table1").rows(asked), queue)
    assert found.test_error.tolist() == [0] * 4 and "pretrained" in caption(found)

    frozen._features.cache_clear()
    embed = Classifier.embed
    monkeypatch.setattr(Classifier, "embed", lambda self, x: embed(self, x) if len(x) == 1 else pytest.fail("again"))
    assert [benchmark_for(run, tmp_path).fingerprint for run in found.settings] == [r.fingerprint for r in found.record]
