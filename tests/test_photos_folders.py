"""What folders stand for: classes, splits, the pool and by-products, alone and beside a table."""

import shutil
import subprocess
import sys
from pathlib import PurePosixPath

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from photo_files import picture

from reliamatch import ReliaMatchError, photos
from reliamatch.photos.layout import Layout


@pytest.fixture
def check(tmp_path):
    def check(files, table=None, **options):
        for seed, name in enumerate(files.split()):
            picture(tmp_path / "photos" / name, seed=seed)
        labels = table and pd.Series(table)
        return photos.check(tmp_path / "photos", labels, cache=tmp_path / "cache", **options)

    return check


def places(*folders):
    """Each folder as `split:class`."""
    layout = Layout(sorted({f"{parent}/" for name in folders for parent in PurePosixPath(name, "a").parents[:-1]}))
    return " ".join(f"{place.split}:{place.label}" for place in (layout.place(f"{name}/a.png") for name in folders))


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("train/cat train/dog val/cat test/dog", "train:cat train:dog val:cat test:dog"),
        ("train/a train/b validation/a no_label/no_label extra more/a", "train:a train:b val:a : : :a"),
        ("Training_Set/a Training_Set/b test1", "train:a train:b test:"),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a", "train:a train:b test:a"),
        ("data/train/a data/train/b data/valid/a unlabeled", "train:a train:b val:a :"),
        ("train/a train/b notes", "train:a train:b :"),
        ("cat/train cat/test dog/train dog/test", "train:cat test:cat train:dog test:dog"),
        ("cat dog test", ":cat :dog test:"),
        ("cat dog bird test/cat test/dog", ":cat :dog :bird test:cat test:dog"),
        ("train car bus", ":train :car :bus"),
        ("valid/a valid/b invalid/a", ":valid :valid :invalid"),
        ("test_tube train_station swimming_pool/test", ":test_tube :train_station :swimming_pool"),
        ("labeled_images/cat labeled_images/dog unlabeled_images/cat", ":cat :dog :"),
    ],
)
def test_a_split_is_never_a_class(folders, expected):
    assert places(*folders.split()) == expected


@given(
    words=st.sampled_from(
        ["unlabeled", "unlabelled", "no label", "not labeled", "to label", "unannotated", "unsorted"]
    ),
    ending=st.sampled_from(["", " images", " data", " 2"]),
    joint=st.sampled_from(["", " ", "_", "-"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
)
def test_the_pool_under_any_usual_name(words, ending, joint, case):
    pool = case(words + ending).replace(" ", joint)
    assert places("cat", "dog", pool, f"{pool}/cat") == ":cat :dog : :"


def test_held_out_labels_are_apart_and_no_picture_is_on_both_sides(check, tmp_path):
    check("train/a/1.png train/b/1.png val/a/1.png test/c/1.png")
    shutil.copy(tmp_path / "photos/train/a/1.png", tmp_path / "photos/val/a/copy.png")
    found = check("")
    assert (found.counts, found.unlabeled) == ({"a": 1, "b": 1}, 0)
    assert found.held_out == {"val/a/1.png": "a", "test/c/1.png": "c"}
    assert found.splits == {"val/a/1.png": "val", "test/c/1.png": "test"}
    assert "copies of training images: 'val/a/copy.png'" in str(found) and "scored as wrong: 'c'" in str(found)


def test_an_export_with_a_table_in_each_split(check, tmp_path):
    check("train/1.png train/2.png valid/1.png")
    (tmp_path / "photos/train/_classes.csv").write_text("filename, a, b\n1.png, 1, 0\n2.png, 0, 1")
    (tmp_path / "photos/valid/_classes.csv").write_text("filename, a, b\n1.png, 0, 1\n2.png, 1, 0")
    found = check("")
    assert (found.labels, found.held_out) == ({"train/1.png": "a", "train/2.png": "b"}, {"valid/1.png": "b"})
    assert found.unmatched == ["row 3: valid/2.png: no such image"]


CLASSES = "cat/1.png cat/2.png dog/3.png dog/4.png unlabeled/5.png"


@pytest.mark.parametrize(
    ("files", "table", "options", "counts"),
    [
        (CLASSES, {"5.png": "Cat"}, {}, {"cat": 3, "dog": 2}),
        (CLASSES, {"5.png": "cat", "1.png": "dog", "2.png": None}, {}, {"cat": 2, "dog": 3}),
        (CLASSES, {"5.png": "fox"}, {"folder_labels": True}, {"cat": 2, "dog": 2, "fox": 1}),
        (CLASSES, {"5.png": "cat"}, {"folder_labels": False}, {"cat": 1}),
        (CLASSES + " new/6.png new/7.png", {"6.png": "cat", "7.png": None}, {}, {"cat": 3, "dog": 2}),
        ("may/1.png may/2.png june/3.png", {"1.png": "cat"}, {}, {"cat": 1}),
    ],
)
def test_a_table_beside_folders(check, files, table, options, counts):
    assert {name.lower(): count for name, count in check(files, table, **options).counts.items()} == counts


@pytest.mark.parametrize("table", [{"5.png": "fox"}, {"3.png": "cat"}])
def test_folders_that_may_be_classes_are_asked_about(check, table):
    with pytest.raises(ReliaMatchError, match=r"'cat', 'dog' classes.*--folder-labels"):
        check(CLASSES, table)


@pytest.mark.parametrize(
    ("masks", "pattern"),
    [("a/1.png b/2.png", "*.png"), ("a/1_Mask.png b/2_Mask.png", "*_Mask.*"), ("masks/1.png masks/2.png", "masks")],
)
def test_by_products_are_named_and_a_pattern_leaves_them_out(check, masks, pattern):
    assert f'--exclude "{pattern}"' in str(check(f"a/1.jpg b/2.jpg {masks}"))
    assert check("", exclude=[pattern]).images == ["a/1.jpg", "b/2.jpg"]


def test_an_archive_and_other_formats_are_named(tmp_path):
    (tmp_path / "a.CR2").touch()
    with pytest.raises(ReliaMatchError, match=r"only 1 \.cr2"):
        photos.check(tmp_path)
    (tmp_path / "photos.zip").touch()
    for path in tmp_path, tmp_path / "photos.zip":
        with pytest.raises(ReliaMatchError, match="Unpack"):
            photos.check(path)


def test_check_imports_nothing_heavy(check, tmp_path):
    root = check(CLASSES).root
    (tmp_path / "labels.csv").write_text("5.png,cat")
    code = "import sys, reliamatch.cli as cli; cli.app(standalone_mode=False)\n"
    code += "print({'torch', 'pandas'} & set(sys.modules))"
    words = ["check", root, "--labels", tmp_path / "labels.csv", "--cache", tmp_path]
    printed = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
    assert printed.startswith("5 images: 5 labeled") and printed.endswith("set()\n")
