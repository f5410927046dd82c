import pickle
import struct
import urllib.error
from dataclasses import replace

import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import datasets

from reliamatch import ReliaMatchError, TrainingData, load_benchmark
from reliamatch.data import benchmarks
from reliamatch.errors import DataUnavailable


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.integers(0, 2**40), st.data())
def test_splits_are_stratified_disjoint_and_nested(sizes, seed, data):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    count = data.draw(st.integers(len(sizes), len(labels)))
    chosen, rest = benchmarks.stratified_split(labels, count, seed)
    assert sorted(chosen.tolist() + rest.tolist()) == list(range(len(labels)))
    assert len(chosen) == count
    counts = labels[chosen].bincount(minlength=len(sizes))
    assert counts.min() >= 1
    assert (counts - torch.tensor(sizes) * count / len(labels)).abs().max() < len(sizes)
    assert set(benchmarks.stratified_split(labels, len(sizes), seed)[0].tolist()) <= set(chosen.tolist())


@given(st.lists(st.integers(10, 40), min_size=2, max_size=6), st.integers(1, 10), st.integers(0, 2**40))
def test_equal_labels_ignore_the_classes_sizes(sizes, each, seed):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    chosen, _ = benchmarks.stratified_split(labels, each * len(sizes), seed, equal=True)
    assert labels[chosen].bincount().tolist() == [each] * len(sizes)


def test_the_seed_names_the_split_but_not_the_test_set(digits):
    again, other = load_benchmark("digits", seed=0), load_benchmark("digits", seed=1)
    assert again.fingerprint == digits.fingerprint != other.fingerprint
    assert other.test.images.equal(digits.test.images)
    assert digits.data.labels[digits.data.labeled_ids].bincount().tolist() == [3] * 10
    assert torch.cat(list(digits.split.values())).sort().values.equal(torch.arange(1797 - 500))


def test_a_long_tail_thins_only_the_pool(digits):
    thinned = load_benchmark("digits", pool_imbalance=20)
    counts = thinned.true_labels[thinned.data.pool_ids].bincount()
    assert counts[0] / counts[-1] == pytest.approx(20, abs=3)
    assert thinned.split["labeled"].equal(digits.split["labeled"])
    assert thinned.data.images[thinned.data.labeled_ids].equal(digits.data.images[digits.data.labeled_ids])


@given(st.floats(0.1, 0.7), st.sampled_from([1, 20]))
def test_unknown_classes_make_up_their_share_of_the_pool_and_are_nowhere_else(share, imbalance):
    benchmark = load_benchmark("digits", pool_imbalance=imbalance, pool_unknown=share)
    data, strangers = benchmark.data, benchmark.true_labels == benchmarks.UNKNOWN_CLASS
    assert strangers[data.pool_ids].float().mean() == pytest.approx(share, abs=0.01)
    assert not strangers[data.labeled_ids].any() and len(data.classes) == 10 - np.ceil(round(10 * share, 6))
    for labels in data.labels[data.labeled_ids], data.validation.labels, benchmark.test.labels:
        assert labels.unique().tolist() == list(range(len(data.classes)))


def test_the_other_built_in_sets_are_read_from_their_official_layouts(tmp_path, monkeypatch):
    labels = np.arange(40, dtype=np.uint8) % 2
    (raw := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    (binary := tmp_path / "stl10_binary").mkdir()
    for part in "train", "t10k":
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 40, 28, 28) + labels.repeat(784).tobytes()
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 40) + labels.tobytes())
    for part in "train", "test", "unlabeled":
        labels.repeat(3 * 96 * 96).tofile(binary / f"{part}_X.bin")
        (labels + 1).tofile(binary / f"{part}_y.bin")
    (binary / "class_names.txt").write_text("airplane\nbird\n")
    for number, label in enumerate(labels.tolist()):
        (folder := tmp_path / "eurosat" / "2750" / f"class{label}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 64), (label,) * 3).save(folder / f"{number}.png")
    monkeypatch.setattr(datasets.stl10, "check_integrity", lambda *_: True)
    for name, sizes in {"fashion-mnist": (40, 40, 0), "stl10": (80, 40, 40), "eurosat": (32, 8, 0)}.items():
        train, test, _ = benchmarks.read_dataset(name, tmp_path)
        assert (len(train.labels), len(test.labels), int((train.labels == -1).sum())) == sizes
        assert train.images.shape[-1] == benchmarks.DATASETS[name].side
        assert train.images[:, 0, 0, 0].long()[train.labels >= 0].equal(train.labels[train.labels >= 0])


@pytest.fixture
def generated(tmp_path, monkeypatch):
    """Small files in the official formats. Image i is red i, green 200, blue its label."""
    labels = np.arange(60) % 10
    pixels = np.stack([np.arange(60), np.full(60, 200), labels], axis=1).astype(np.uint8)
    planes = np.broadcast_to(pixels[:, :, None, None], (60, 3, 32, 32))
    batch = {"data": planes.reshape(60, -1), "labels": labels.tolist(), "label_names": list("abcdefghij")}
    batch |= {"fine_labels": batch["labels"], "fine_label_names": batch["label_names"]}
    for source in datasets.CIFAR10, datasets.CIFAR100:
        (tmp_path / source.base_folder).mkdir()
        for name in [name for name, _ in source.train_list + source.test_list] + [source.meta["filename"]]:
            (tmp_path / source.base_folder / name).write_bytes(pickle.dumps(batch))
    for name in "train_32x32.mat", "test_32x32.mat":  # SVHN calls the digit 0 "10"
        scipy.io.savemat(
            tmp_path / name, {"X": planes.transpose(2, 3, 1, 0), "y": np.where(labels, labels, 10)[:, None]}
        )
    for module in datasets.cifar, datasets.svhn, datasets.utils:
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    for name in "cifar10", "cifar100", "svhn":
        monkeypatch.setitem(benchmarks.DATASETS, name, replace(benchmarks.DATASETS[name], labels=20, validation=10))
    return tmp_path


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn"])
def test_images_stay_with_their_labels_and_colours(generated, name):
    benchmark = load_benchmark(name, root=generated)
    for images, labels in (benchmark.data.images, benchmark.true_labels), benchmark.data.validation, benchmark.test:
        assert images.shape[1:] == (3, 32, 32)
        assert (images[:, 1] == 200).all()
        assert images[:, 2, 0, 0].long().equal(labels)
    assert len(benchmark.data.labeled_ids) == 20


def test_a_failed_download_names_the_files_and_the_folder(tmp_path, monkeypatch):
    def offline(*arguments, **options):
        raise urllib.error.URLError("offline")

    monkeypatch.setattr(datasets.svhn, "download_url", offline)
    with pytest.raises(DataUnavailable, match=f"train_32x32.mat and .*test_32x32.mat in {tmp_path}"):
        load_benchmark("svhn", root=tmp_path)


def test_arrays_in_any_usual_layout_are_the_same_data():
    grey = np.arange(4 * 25, dtype=np.uint8).reshape(4, 5, 5)
    layouts = grey, grey[:, None], grey[..., None], torch.tensor(grey), grey[:, ::-1].copy()[:, ::-1]
    loaded = [TrainingData.from_arrays(images, [7, -1, 3, 7]) for images in layouts]
    assert len({data.fingerprint for data in loaded}) == 1
    assert (loaded[0].classes, loaded[0].labels.tolist()) == ((3, 7), [1, -1, 0, 1])


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (np.zeros((2, 4, 4)), [0, 1], "must be uint8"),
        (np.zeros((2, 4, 4), np.uint8), [0, 1, 1], "There are 2 images"),
        (np.zeros((2, 4, 4), np.uint8), ["a", "b"], "must be integers"),
        (np.zeros((2, 4, 4), np.uint8), [0, -1], "At least two classes"),
        (np.zeros((2, 4, 4, 4), np.uint8), [0, 1], "1 or 3 channels"),
        (np.full((2, 4), np.nan), [0, 1], "NaN"),
        ([np.zeros((4, 4), np.uint8), np.zeros((5, 4), np.uint8)], [0, 1], "of one size"),
    ],
)
def test_bad_arrays_get_a_clear_error(images, labels, message):
    with pytest.raises(ReliaMatchError, match=message):
        TrainingData.from_arrays(images, labels)
