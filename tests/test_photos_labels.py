import csv
import shutil
import unicodedata

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from photo_files import album, picture
from PIL import Image

from reliamatch import ReliaMatchError, photos
from reliamatch.photos import tables
from reliamatch.photos.folders import table_labels
from reliamatch.photos.tables import Row, read_table, write_csv

CLEAN = [("a.jpg", "cat"), ("b.jpg", "dög"), ("c.jpg", "")]


@pytest.fixture
def check(tmp_path):
    return lambda *table: photos.check(tmp_path / "photos", *table, cache=tmp_path / "cache")


@pytest.fixture
def read(tmp_path):
    def read(content, **columns):
        path = tmp_path / "labels.csv"
        if isinstance(content, openpyxl.Workbook):
            content.save(path := path.with_suffix(".xlsx"))
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [(row.file, row.label) for row in read_table(path, **columns)]

    return read


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


@given(
    delimiter=st.sampled_from([",", ";", "\t", "|", ", "]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    start=st.sampled_from(["", "\ufeff"]),
    title=st.sampled_from([[], ["My labels, May; v2", ""], ["sep=;"]]),
    header=st.tuples(
        st.sampled_from(["Filename", "image", "path", "File Name"]), st.sampled_from(["Label", "class", "category"])
    ),
    quote=st.sampled_from(["", '"']),
    order=st.permutations(range(3)),
)
def test_every_saved_form_is_the_clean_table(tmp_path_factory, delimiter, newline, start, title, header, quote, order):
    rows = [(*header, "id"), ("", "", ""), *((*row, "7") for row in CLEAN)]
    lines = [delimiter.join(quote + row[column] + quote for column in order) for row in rows]
    path = tmp_path_factory.mktemp("table") / "labels.csv"
    path.write_bytes((start + newline.join(title + lines)).encode())
    assert [(row.file, row.label) for row in read_table(path)] == CLEAN


def test_workbook_with_a_title_and_a_sheet_of_notes(read):
    book = workbook(
        ["My labels"], [], [None, "Image", "Class"], *([None, file, label or None] for file, label in CLEAN)
    )
    book.create_sheet("Notes", 0).append(["Taken in May"])
    assert read(book) == CLEAN
    book.create_sheet("Older").append(["file", "label"])
    with pytest.raises(ReliaMatchError, match=r"several sheets \(Sheet, Older\)"):
        read(book)


def test_two_columns_need_no_header(read):
    assert read("a.jpg,cat\nb.jpg,dög\nc.jpg,\n") == CLEAN


def test_labels_stay_as_typed(read):
    assert [label for _, label in read("file,label\na,NA\nb,None\nc,007\nd,\ne,1\nf,#N/A")] == [
        "NA",
        "None",
        "007",
        "",
        "1",
        "",
    ]
    book = workbook(["file", "label"], ["a", 7], ["b", 1.0], ["c", None], ["d", "NA"], ["e", 2.5], ["f", True])
    book.active["B2"].number_format = "000"
    assert [label for _, label in read(book)] == ["007", "1", "", "NA", "2.5", "TRUE"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,label,class\na,b,c", "'label' and 'class'.*--label-column"),
        ("filename,path,label\na,b,c", "'filename' and 'path'.*--file-column"),
        ("Bild;Art\na.jpg;cat", "among 'Bild', 'Art'.*--file-column and --label-column"),
        ("file,label\na.jpg,cat, large", "row 2, has more cells"),
        ('file,label,note\na.jpg,cat,"oops\nb.jpg,dog,', "row 2.*quotation mark"),
        ("file,label\na.jpg,dög".encode("cp1252"), "not UTF-8"),
        ("file,label\na.jpg,cat".encode("utf-16"), "not UTF-8"),
        ("\n", "is empty"),
    ],
)
def test_an_ambiguous_table_names_the_cause(read, content, message):
    with pytest.raises(ReliaMatchError, match=message):
        read(content)


def test_flags_choose_the_columns(read):
    assert read("Bild,label,class\na,b,c", file_column="bild", label_column="class") == [("a", "c")]


def test_limits_and_damaged_workbooks(read, tmp_path, monkeypatch):
    (tmp_path / "not.xlsx").write_text("file,label")
    with pytest.raises(ReliaMatchError, match="not a readable Excel workbook"):
        read_table(tmp_path / "not.xlsx")
    for limit in "MAX_UNPACKED_MEGABYTES", "MAX_MEGABYTES":
        monkeypatch.setattr(tables, limit, 0)
        with pytest.raises(ReliaMatchError, match="limit of 0 MB"):
            read(workbook(["file", "label"]))


DECOMPOSED = unicodedata.normalize("NFD", "may/café.jpg")
IMAGES = [DECOMPOSED, "may/1.jpg", "june/1.jpg", "june/my cat.JPG", "loose.png"]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("may\\1.jpg", "may/1.jpg"),
        ("./june/1.jpg", "june/1.jpg"),
        ("C:\\Users\\me\\photos\\june\\1.jpg", "june/1.jpg"),
        ("café.jpg", DECOMPOSED),
        ("my cat.jpg", "june/my cat.JPG"),
        ("loose", "loose.png"),
        ("/data/upload/3/0a1b2c3d-my_cat.JPG", "june/my cat.JPG"),
        ("/data/local-files/?d=june/my%20cat.JPG", "june/my cat.JPG"),
        ("1.jpg", None),
        ("july/café.jpg", None),
        ("gone.jpg", None),
        ("", None),
    ],
)
def test_a_row_is_matched_only_when_unique(name, path):
    labels, unmatched = table_labels([Row(2, name, "cat")], IMAGES)
    assert (labels, len(unmatched)) == (([(path, "cat")], 0) if path else ([], 1))


def test_a_row_about_another_folder_does_not_label_a_namesake():
    labels, unmatched = table_labels([Row(2, "loose.png", "cat"), Row(3, "gone/loose.png", "dog")], IMAGES)
    assert (labels, [row.number for row, _ in unmatched]) == ([("loose.png", "cat")], [3])


@given(st.text("=+-@'1a(,\"", min_size=1, max_size=5))
def test_written_names_are_no_formulas_and_read_back(tmp_path_factory, name):
    path = tmp_path_factory.mktemp("csv") / "predictions.csv"
    write_csv(path, pd.DataFrame({"path": [f"{name}.jpg"], "label": [name]}))
    for cell in list(csv.reader(path.read_text().splitlines()))[1]:
        assert cell[0] not in "=+-@" or cell[1:].isdigit()
    assert table_labels(read_table(path), [f"{name}.jpg"]) == ([(f"{name}.jpg", name)], [])


def test_suffixes_and_clutter(tmp_path, check):
    root = album(tmp_path / "photos", {"cat": "red"}, labeled=1)
    for seed, suffix in enumerate(["JPG", "jpeg", "jfif", "webp", "avif", "tif", "bmp"]):
        picture(root / "dog" / "deeper" / f"a.{suffix}", "blue", seed)
    for junk in ".DS_Store", "cat/._0.png", "__MACOSX/cat/0.png", ".ipynb_checkpoints/0.png", "cat/Thumbs.db":
        picture(root / junk, "green", format="PNG")
    (root / "cat" / "loop").symlink_to(root)
    (root / "bird").mkdir()
    (root / "notes.txt").touch()
    found = check()
    assert (found.counts, len(found.images), found.unreadable) == ({"cat": 1, "dog": 7}, 8, {})
    assert found.notes == [
        "Ignored, as they are not images: 1 .txt.",
        "Left out, as they have no usable labeled image: 'bird'.",
        "Trained, but not tested, as they have only one labeled image: 'cat'.",
    ]


def test_the_pool_and_numbered_classes(tmp_path, check):
    root = album(tmp_path / "photos", {"100": "red", "labeled/2": "green", "10": "blue"}, labeled=2, unlabeled=1)
    picture(root / "loose.png", seed=9)
    assert (list(check().counts), check().unlabeled) == (["2", "10", "100"], 4)


def test_splits_are_not_taken_for_classes(tmp_path, check):
    album(tmp_path / "photos", {"train/cat": "red", "test/cat": "blue"})
    with pytest.raises(ReliaMatchError, match="splits, not classes"):
        check()


def test_broken_files_are_listed(tmp_path, check):
    root = album(tmp_path / "photos", {"cat": "red", "dog": "blue"})
    (root / "cat" / "empty.jpg").touch()
    (root / "cat" / "link.jpg").symlink_to(root / "gone.jpg")
    cut = picture(root / "dog" / "cut.jpg", size=(300, 300))
    cut.write_bytes(cut.read_bytes()[:-500])
    found = check()
    assert (list(found.unreadable), found.counts) == (
        ["cat/empty.jpg", "cat/link.jpg", "dog/cut.jpg"],
        {"cat": 3, "dog": 3},
    )
    assert "cat/empty.jpg: empty file" in str(found)


def test_duplicates_count_once_and_conflicts_lose_their_label(tmp_path, check):
    root = album(tmp_path / "photos", {"cat": "red", "dog": "blue"})
    shutil.copy(root / "cat/0.png", root / "dog/copy.png")
    Image.open(root / "cat/1.png").save(root / "resaved.bmp")
    found = check()
    assert found.duplicates == [["cat/0.png", "dog/copy.png"], ["cat/1.png", "resaved.bmp"]]
    assert found.conflicts == {"cat/0.png": ["cat", "dog"], "dog/copy.png": ["cat", "dog"]}
    assert (found.counts, found.unlabeled) == ({"cat": 2, "dog": 3}, 1)


def test_a_table_replaces_the_folders_and_its_spellings_merge(tmp_path, check):
    album(tmp_path / "photos", {"may": "red"}, labeled=7)
    rows = (
        "0.png,Cat",
        "1.png,cat",
        "2.png,cat ",
        "3.png,",
        "6.png,Unlabeled",
        "4.png,dog",
        "5.png,dog",
        "5.png,cat",
        "9.png,dog",
    )
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    found = check(tmp_path / "labels.csv")
    assert (found.counts, found.unlabeled, list(found.conflicts)) == ({"cat": 3, "dog": 1}, 3, ["may/5.png"])
    assert "'cat', 'Cat' are read as one class" in str(found)
    assert "row 10: 9.png: no such image" in str(found)
