import csv
import json
import shutil
import unicodedata
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from photo_files import album, picture
from PIL import Image

from reliamatch import ReliaMatchError, photos
from reliamatch.photos import sheets
from reliamatch.photos.matching import match_rows
from reliamatch.photos.results import write_csv
from reliamatch.photos.tables import LabelRow, LabelTable, read_table

CLEAN = [("a.jpg", "cat"), ("b.jpg", "dög"), ("c.jpg", "")]


@pytest.fixture
def check(tmp_path):
    return lambda *table, **options: photos.check(tmp_path / "photos", *table, cache=tmp_path / "cache", **options)


@pytest.fixture
def read(tmp_path):
    def read(content, name="labels.csv", **columns):
        path = tmp_path / name
        if isinstance(content, openpyxl.Workbook):
            content.save(path := path.with_suffix(".xlsx"))
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [(row.file, row.label) for row in read_table(path, **columns).rows]

    return read


def table_labels(rows, images):
    return match_rows(LabelTable(rows, [], None), images, Path("photos"))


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
    assert [(row.file, row.label) for row in read_table(path).rows] == CLEAN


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
        ("file,class,species\na,Aves,crow", "'class' and 'species'.*--label-column"),
        ("file,label\na,cat\nb,NA\nc,NA", '2 of 3 rows.*--unlabeled="NA"'),
        ("file,cat,dog\n" + "a,1,0\n" * 60 + "b,2,0", "row 62, has '2'"),
        ("a.jpg 1 2 1\nb.jpg 3 1 1", "Found no file and label"),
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
        monkeypatch.setattr(sheets, limit, 0)
        with pytest.raises(ReliaMatchError, match="limit of 0 MB"):
            read(workbook(["file", "label"]))


DECOMPOSED = unicodedata.normalize("NFD", "may/café.jpg")
IMAGES = [DECOMPOSED, "may/1.jpg", "june/1.jpg", "june/my cat.JPG", "loose.png", "shot (2).png"]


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
        ("/data/upload/3/0a1b2c3d-my_cat_Xy12abc.JPG", "june/my cat.JPG"),
        ("/data/upload/my_cat_Xy12abc.JPG", "june/my cat.JPG"),
        ("/data/upload/0123456789abcdef0123456789abcdef-loose.png", "loose.png"),
        ("/data/upload/3/0a1b2c3d-shot_2.png", "shot (2).png"),
        ("/storage-data/uploaded/?filepath=upload/3/0a1b2c3d-loose.png", "loose.png"),
        ("/tasks/1/presign/?fileuri=czM6Ly9iL21heS8xLmpwZw==", "may/1.jpg"),
        ("https://example.org/may/1.jpg?signature=a/b", "may/1.jpg"),
        ("loose_png.rf.0a1b2c.jpg", "loose.png"),
        ("1.jpg", None),
        ("july/café.jpg", None),
        ("gone.jpg", None),
        ("", None),
    ],
)
def test_a_row_is_matched_only_when_unique(name, path):
    labels, unmatched = table_labels([LabelRow(2, name, "cat")], IMAGES)
    assert (labels, len(unmatched)) == (([(path, "cat")], 0) if path else ([], 1))


def test_a_row_about_another_folder_does_not_label_a_namesake():
    labels, unmatched = table_labels([LabelRow(2, "loose.png", "cat"), LabelRow(3, "gone/loose.png", "dog")], IMAGES)
    assert (labels, [row.number for row, _ in unmatched]) == ([("loose.png", "cat")], [3])


@given(st.text("=+-@'1a(,\"", min_size=1, max_size=5))
def test_written_names_are_no_formulas_and_read_back(tmp_path_factory, name):
    path = tmp_path_factory.mktemp("csv") / "predictions.csv"
    write_csv(path, pd.DataFrame({"path": [f"{name}.jpg"], "label": [name]}))
    for cell in list(csv.reader(path.read_text().splitlines()))[1]:
        assert cell[0] not in "=+-@" or cell[1:].isdigit()
    assert table_labels(read_table(path).rows, [f"{name}.jpg"]) == ([(f"{name}.jpg", name)], [])


def test_suffixes_and_clutter(tmp_path, check):
    root = album(tmp_path / "photos", {"cat": "red"}, labeled=1)
    for seed, suffix in enumerate(["JPG", "jpeg", "jfif", "webp", "avif", "tif", "bmp"]):
        picture(root / "dog" / "deeper" / f"{seed}.{suffix}", "blue", seed)
    for junk in ".DS_Store", "cat/._0.png", "__MACOSX/cat/0.png", ".ipynb_checkpoints/0.png", "cat/Thumbs.db":
        picture(root / junk, "green", format="PNG")
    (root / "cat" / "loop").symlink_to(root)
    (root / "bird").mkdir()
    (root / "notes.txt").touch()
    found = check()
    assert (found.counts, len(found.images), found.unreadable) == ({"cat": 1, "dog": 7}, 8, {})
    assert found.notes == [
        "Ignored, as they are in no image format that is read: 1 .txt.",
        "Left out, as they have no usable labeled image: 'bird'.",
        "Trained, but not tested, as they have only one labeled image: 'cat'.",
    ]


def test_the_pool_and_numbered_classes(tmp_path, check):
    root = album(tmp_path / "photos", {"100": "red", "labeled/2": "green", "10": "blue"}, labeled=2, unlabeled=1)
    picture(root / "loose.png", seed=9)
    assert (list(check().counts), check().unlabeled) == (["2", "10", "100"], 4)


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


def test_a_tables_spellings_merge(tmp_path, check):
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


def task(file, *choices, **annotation):
    result = [{"from_name": "choice", "value": {"choices": [choice]}} for choice in choices]
    guess = [{"result": [{"value": {"choices": ["bird"]}}]}]
    return {"id": 1, "data": {"image": file}, "annotations": [{"result": result} | annotation], "predictions": guess}


RECORDS = [{"file_name": file, "label": label or None} for file, label in CLEAN]
ITEMS = [{"id": file, "annotations": [{"type": "label", "label_id": n}][: 2 - n]} for n, (file, _) in enumerate(CLEAN)]
EXPORTS = {
    "one-hot.csv": "filename, Unlabeled, cat, dög\na.jpg, 0, 1, 0\nb.jpg, 0, 0, 1\nc.jpg, 1, 0, 0",
    "floats.csv": "image,cat,dög,site\na.jpg,1.0,0.0,x\nb.jpg,0.0,1.0,y\nc.jpg,0.0,0.0,x",
    "lists.csv": 'Image Name,Classes\na.jpg,"[""cat""]"\nb.jpg,[\'dög\']\nc.jpg,[]',
    "r.csv": '"","file","species"\n"1","a.jpg","cat"\n"2","b.jpg","dög"\n"3","c.jpg",NA',
    "studio.csv": 'annotation_id,choice,id,image\n1,cat,1,a.jpg\n2,"{""choices"": [""dög""]}",2,b.jpg\n,,3,c.jpg',
    "list.txt": "a.jpg cat\nb.jpg   dög\nc.jpg\n",
    "metadata.jsonl": "\r\n".join(map(json.dumps, RECORDS)),
    "records.json": json.dumps(RECORDS),
    "mapping.json": json.dumps(dict(CLEAN)),
    "studio.json": json.dumps([task("a.jpg", "cat"), task("b.jpg", "dög"), task("c.jpg", "cat", was_cancelled=True)]),
    "datumaro.json": json.dumps(
        {"categories": {"label": {"labels": [{"name": "cat"}, {"name": "dög"}]}}, "items": ITEMS}
    ),
    "cvat.xml": '<annotations><image name="a.jpg"><tag label="cat"/></image><image name="b.jpg"><tag label="dög"/>'
    '</image><image name="c.jpg"/></annotations>',
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_is_the_clean_table(read, name):
    assert read(EXPORTS[name], name) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"file": "a.jpg", "label": 1}\n{"file"', "not valid JSONL.*line 2"),
        ("a.json", '{"images": [], "annotations": []}', "Boxes and outlines are not read"),
        ("a.xml", "<annotations>", "not valid XML"),
    ],
)
def test_an_export_that_cannot_be_read_names_the_cause(read, name, content, message):
    with pytest.raises(ReliaMatchError, match=message):
        read(content, name)


def test_the_user_says_what_na_means(read):
    table = "file,label\na,cat\nb,NA\nc,NA"
    assert [label for _, label in read(table, unlabeled="NA")] == ["cat", "", ""]
    assert [label for _, label in read(table, unlabeled="")] == ["cat", "NA", "NA"]


@pytest.mark.parametrize(
    ("rows", "labels", "options"),
    [
        (
            "predicted\na,cat,1,given,,,\nb,dog,1,review,,,cat\nc,cat,1,accepted,,,cat\nd,cat,1,Given,,,cat",
            "cat,dog,,cat",
            {},
        ),
        ("\na,cat,1,given,,\nb,dog,1,review,,\nc,cat,1,accepted,,", "cat,,", {}),
        ("fixed\na,cat,1,given,,,\nb,cat,1,review,,,dog\nc,cat,1,accepted,,,", "cat,dog,", {"label_column": "fixed"}),
    ],
)
def test_in_predictions_only_the_users_labels_count(read, rows, labels, options):
    table = read("path,label,confidence,status,rejected_by,note," + rows, **options)
    assert [label for _, label in table] == labels.split(",")


def test_a_carriage_return_in_a_name_is_quoted_and_read_back(tmp_path):
    row = {"path": ["a\rb.jpg"], "label": ["cat"], "confidence": [0.5], "status": ["given"]}
    write_csv(tmp_path / "p.csv", pd.DataFrame(row))
    assert pd.read_csv(tmp_path / "p.csv").to_dict("list") == row
    assert table_labels(read_table(tmp_path / "p.csv").rows, row["path"]) == ([("a\rb.jpg", "cat")], [])


def test_a_dataframe_is_a_table(tmp_path, check):
    album(tmp_path / "photos", {"may": "red"})
    frame = pd.DataFrame({"file": [Path("may/0.png"), "1.png", "2.png"], "label": [1, None, 20]})
    for table in frame, frame.set_index("file"), frame.set_index("file")["label"], frame.convert_dtypes():
        assert check(table).labels == {"may/0.png": "1", "may/2.png": "20"}
    assert "Files are from 'file' and labels from 'label'" in str(check(frame))


def test_a_row_with_two_labels_is_a_conflict(tmp_path, check):
    album(tmp_path / "photos", {"may": "red"})
    found = check(pd.DataFrame({"file": ["0.png", "1.png", "2.png"], "labels": [["a"], ["a", "b"], []]}))
    assert (found.labels, found.conflicts) == ({"may/0.png": "a"}, {"may/1.png": ["a", "b"]})


def test_a_column_of_folders_joins_the_file_names_if_the_folders_exist(tmp_path, check):
    album(tmp_path / "photos", {"north/cam1": "red", "north/cam2": "blue"}, labeled=1)
    picture(tmp_path / "photos" / "loose.png", "green")
    found = check(
        pd.DataFrame({"File": "0.png", "RelativePath": ["north\\cam1", "north\\cam2"], "Species": ["a", "b"]})
    )
    assert found.labels == {"north/cam1/0.png": "a", "north/cam2/0.png": "b"}
    assert check(pd.DataFrame({"file": ["loose.png"], "folder": "x", "label": "a"})).labels == {"loose.png": "a"}


def test_a_folder_before_the_names_must_be_ours(tmp_path, check):
    for seed in range(2):
        picture(tmp_path / "photos" / f"{seed}.png", seed=seed)

    def matched(*files):
        return list(check(pd.DataFrame({"file": files, "label": "a"})).labels)

    assert matched("old/0.png", "old/1.png") == matched("0.png", "D:/photos/1.png") == ["0.png", "1.png"]
    assert matched("0.png", "site_b/1.png") == matched("photos/0.png", "site_b/1.png") == ["0.png"]
    picture(tmp_path / "site_b" / "0.png", "blue")
    assert matched("site_a/0.png", "site_b/1.png") == matched("site_b/0.png") == []
