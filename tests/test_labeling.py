"""The label file, the choice of images and the session. `test_labeling_view.py` has the server and the browser."""

import inspect
import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from photo_files import album, picture, save_backbone
from typer.testing import CliRunner

from reliamatch import ReliaMatchError, cli, photos
from reliamatch.benchmarks import labeling as benchmark
from reliamatch.fewlabels import space
from reliamatch.photos.inventory import Inventory
from reliamatch.photos.labeling import choosing, guide, label, store
from reliamatch.photos.labeling.collection import Collection
from reliamatch.photos.labeling.guide import Guide
from reliamatch.photos.labeling.session import Session
from reliamatch.photos.labeling.store import Entry, LabelFile, class_name, path_cell
from reliamatch.photos.matching import match_rows
from reliamatch.photos.tables import read_table


def blobs(sizes, spread=0.3, seed=0):
    random, truth = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    features = random.standard_normal((len(sizes), 16))[truth] + spread * random.standard_normal((len(truth), 16))
    return features.astype(np.float32), truth


def session_on(path, sizes=(30, 30, 30)):
    features, _ = blobs(sizes)
    return Session(Collection(path.parent, [[f"{row}.jpg"] for row in range(len(features))], features, LabelFile(path)))


def put(session, row, name, **more):
    return session.answer({"action": "label", "id": row, "label": name, **more})


def batch(session, queue="next", **more):
    return session.answer({"action": "batch", "queue": queue, **more})["items"]


def saved(path):
    return {row.file: row.label for row in read_table(path).rows}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.csv"


# ----- The file


@given(st.text(st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1, max_size=12), st.text(max_size=12))
@example("=1+1", "=HYPERLINK(1)")
@example(' a,"b";c', "'=x")
@example("two\nlines", "-1")
@example("caf\udce9", "none")
@example("100%25", "a;b|c")
def test_fit_reads_back_any_file_and_any_accepted_class(tmp_path_factory, stem, typed):
    try:
        name = class_name(typed)
    except ReliaMatchError:
        name = "cat"
    path, image = tmp_path_factory.mktemp("file") / "labels.csv", f"{stem}.jpg"
    with LabelFile(path).editing() as entries:
        entries[path_cell(image)] = Entry(name, "chosen")
    assert match_rows(read_table(path), [image, "other.png"], Path("photos")) == ([(image, name)], [])
    assert LabelFile(path).read() == {path_cell(image): Entry(name, "chosen")}


def test_fit_takes_none_for_a_class_without_asking(path):
    session = session_on(path)
    for row, name in enumerate(["none", "none", "none", "crack"]):
        put(session, row, name)
    assert list(saved(path).values()) == ["none", "none", "none", "crack"]


def test_no_cell_is_a_formula(path):
    with LabelFile(path).editing() as entries:
        entries[path_cell("=A1.jpg")] = Entry("@cat", "chosen")
    assert path.read_text() == "path,label,source,format\n./=A1.jpg,'@cat,chosen,reliamatch-labels/1\n"


@pytest.mark.parametrize("name", ["", "  ", "unlabeled", "#N/A", '["cat"]', "[]", "a\0b", "x" * 101])
def test_a_name_that_fit_would_misread_is_refused(name):
    with pytest.raises(ReliaMatchError, match="name"):
        class_name(name)


def test_what_a_spreadsheet_did_to_the_file_is_kept(path):
    path.write_text("\ufeffpath;label;source;format;remark\ngone.jpg;owl;;;blurred\n1.jpg;Cat;;;mine\n", "utf-8")
    session = session_on(path)
    assert put(session, 2, " CAT ")["label"] == "Cat"
    put(session, 1, "dog", was="Cat")
    table = pd.read_csv(path).fillna("")
    assert table[["label", "remark"]].to_numpy().tolist() == [["owl", "blurred"], ["dog", "mine"], ["Cat", ""]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,class\n1.jpg,cat\n", "pass it as --labels"),
        (b"path,label,source,format\n1.jpg,cat,chosen,reliamatch-labels/2\n", "upgrade"),
        (b"path,label,source,format\n1.jpg,caf\xe9,,\n", "UTF-8"),
        (b'path,label,source,format\n1.jpg,"cat,,\n2.jpg,dog,,\n', "CSV"),
        (b"path,label,source,format\n1.jpg,cat,,\n1.jpg,dog,,\n", "row 3"),
    ],
)
def test_a_file_that_is_not_understood_is_left_alone(path, content, message):
    path.write_bytes(content)
    assert message in put(session_on(path), 5, "cat")["error"]
    assert path.read_bytes() == content


def test_a_failed_write_is_reported_and_loses_nothing(path, monkeypatch):
    session = session_on(path)
    put(session, 0, "cat")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in put(session, 1, "dog")["error"]
    assert saved(path) == {"0.jpg": "cat"}
    assert session.progress()["classes"] == [("cat", 1)]


def test_a_deleted_file_is_written_again(path):
    session = session_on(path)
    put(session, 0, "cat")
    path.unlink()
    put(session, 1, "dog")
    assert saved(path) == {"0.jpg": "cat", "1.jpg": "dog"}


# ----- The session


def test_sessions_that_write_at_once_lose_nothing(path):
    sessions = [session_on(path), session_on(path)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda row: put(sessions[row % 2], row, f"class {row % 3}"), range(24)))
    assert saved(path) == {f"{row}.jpg": f"class {row % 3}" for row in range(24)}
    assert session_on(path).progress()["labeled"] == 24


def test_a_label_from_another_tab_is_never_replaced_unseen(path):
    first, second = session_on(path), session_on(path)
    change = put(first, 0, "cat")["change"]
    assert "'cat' elsewhere" in put(second, 0, "dog")["error"]
    assert "error" in put(second, 0, "")
    assert put(second, 0, "dog", was="cat")["label"] == "dog"
    assert "changed elsewhere" in first.answer({"action": "undo", "change": change})["error"]
    assert saved(path) == {"0.jpg": "dog"}


@given(st.lists(st.tuples(st.integers(-1, 3), st.sampled_from(["", "a", "A", "b", "c"])), max_size=8))
def test_undo_goes_back_through_every_state_of_the_file(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("undo") / "labels.csv"
    session, trail = session_on(path, (2, 3)), []
    put(session, 4, "a")
    for row, name in steps:
        before, rename = path.read_bytes(), {"action": "rename", "old": "a", "label": name}
        reply = session.answer(rename) if row < 0 else put(session, row, name, was=session.state.names.get(row, ""))
        if "error" in reply:
            assert path.read_bytes() == before
        else:
            trail.append((reply["change"], before))
    for change, before in reversed(trail):
        session.answer({"action": "undo", "change": change})
        assert path.read_bytes() == before


def test_renaming_onto_a_class_merges_the_two(path):
    session = session_on(path)
    for row, name in enumerate(["cta", "cat", "cta"]):
        put(session, row, name)
    assert session.answer({"action": "rename", "old": "cta", "label": "CAT"})["progress"]["classes"] == [("cat", 3)]
    assert session.answer({"action": "rename", "old": "cat", "label": "Cat"})["progress"]["classes"] == [("Cat", 3)]


def test_from_no_labels_to_suggestions_an_estimate_and_a_wrong_label_found(path):
    session = session_on(path)
    first = batch(session)
    assert {(item["why"], len(item["guesses"])) for item in first} == {("typical", 0)}
    for item in first:
        put(session, item["id"], "abc"[item["id"] // 30])
    assert session.answer({"action": "review"})["estimate"][0] == "No estimate yet"

    second = batch(session)
    assert [number for number, item in enumerate(second) if item["why"] == "random"] == [5, 11]
    assert [item["guesses"][0] for item in second] == ["abc"[item["id"] // 30] for item in second]
    for item in batch(session, "random"):
        put(session, item["id"], item["guesses"][0], why=item["why"])
    estimate = ["About 100% right", "95% interval 76 to 100%, from 12 random images"]
    assert session.answer({"action": "review"}) == {"estimate": estimate, "doubted": 0}

    wrong = next(row for row in range(30) if row not in session.state.names)
    put(session, wrong, "c")
    assert [(item["id"], item["label"], item["guesses"]) for item in batch(session, "doubted")] == [(wrong, "c", ["a"])]
    put(session, wrong, "c", was="c")
    assert batch(session_on(path), "doubted") == []
    assert batch(session, "labeled")[0]["id"] == wrong


@pytest.mark.parametrize("sizes", [(1,), (1, 1), (2, 1), (9, 9, 9)])
def test_every_image_is_offered_once_and_a_skipped_one_waits_apart(path, sizes):
    session, shown = session_on(path, sizes), []
    while items := batch(session):
        for item in items:
            assert "error" not in put(session, item["id"], "ab"[item["id"] % 2] if item["id"] else "")
            shown.append(item["id"])
        assert "error" not in session.answer({"action": "review"})
    assert sorted(shown) == list(range(sum(sizes)))
    assert [item["id"] for item in batch(session_on(path, sizes), "skipped")] == [0]
    assert batch(session, "skipped", passed=[0]) == []


@pytest.mark.parametrize(
    "message",
    [
        None,
        [],
        {"action": "x"},
        {"action": "picture", "id": -1},
        {"action": "picture", "id": "../a.jpg"},
        {"action": "picture", "id": 0},
        {"action": "label", "id": 90, "label": "a"},
        {"action": "undo", "change": 0},
    ],
)
def test_a_bad_request_gets_an_error(path, message):
    assert list(session_on(path).answer(message)) == ["error"]
    assert not path.exists()


# ----- The choice


@pytest.mark.parametrize("seed", range(3))
def test_the_first_batch_finds_every_cluster_even_small_ones(seed):
    features, truth = blobs([100, 100, 40, 20, 10, 10], seed=seed)
    first = Guide(features).choose(np.full(len(truth), -1), None, np.ones(len(truth), bool))
    assert len(first) == 12
    assert set(truth[list(first)]) == set(range(6))


def test_a_cluster_without_labels_is_asked_for_once_there_is_a_model():
    features, truth = blobs([60, 60, 60, 20])
    labels, helper = np.where((np.arange(200) % 6 == 0) & (truth < 3), truth, -1), Guide(features)
    chosen = helper.choose(labels, helper.train(labels), labels < 0, count=3)
    assert 3 in truth[list(chosen)]


def test_a_cluster_that_was_skipped_is_not_asked_for_first_again():
    features, truth = blobs([100, 30, 30])
    helper, labels, available = Guide(features), np.full(160, -1), np.ones(160, bool)
    (first,) = helper.choose(labels, None, available, count=1)
    available[first] = False
    (second,) = helper.choose(labels, None, available, count=1)
    assert truth[first] == 0 != truth[second]


def test_need_is_highest_where_two_classes_tie():
    needs = choosing.need(np.array([[1.0, 1, 0], [1, 0.8, 0], [3, 0, 0]]), floor=0.02)
    assert needs[0] == pytest.approx(1.02)
    assert needs[0] > needs[1] > needs[2] == pytest.approx(0.02, abs=1e-3)


def test_the_estimate_is_of_the_pool_and_not_of_the_hard_labels():
    features, truth = blobs([300, 300, 300], spread=2.2)
    helper, labels = Guide(features), np.full(900, -1)
    for _ in range(8):
        rows = list(helper.choose(labels, helper.train(labels), labels < 0))
        labels[rows] = truth[rows]
    sampled = np.array(helper.draw(labels < 0, 100))
    labels[sampled] = truth[sampled]
    true = 100 * (helper.train(labels).predict(features) == truth)[labels < 0].mean()
    estimate = helper.accuracy(labels, sampled)
    assert estimate.low < true < estimate.high < estimate.low + 20


def test_a_folder_beyond_every_limit_is_still_served(monkeypatch):
    for module, name, limit in [(space, "MAX_ROWS", 100), (guide, "MAX_LABELS", 60), (choosing, "SHORTLIST", 40)]:
        monkeypatch.setattr(module, name, limit)
    features, truth = blobs([200, 200, 6])
    helper, labels = Guide(features), np.where(np.arange(406) % 2, truth, -1)
    labels[1] = 1
    model = helper.train(labels)
    assert (model.predict(features)[:400] == truth[:400]).all()
    assert helper.doubts(labels) == {1: 0}
    outside = (labels < 0) & ~helper.in_graph
    assert outside[list(helper.choose(labels, model, outside))].sum() == 12


# ----- Real folders


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    backbone = save_backbone(tmp_path_factory.mktemp("backbone"), depth=1, global_pool="avg")
    return {"backbone": backbone, "image_size": 32, "cache": tmp_path_factory.mktemp("cache")}


def rows_by_path(view):
    return {path: row for row, paths in enumerate(view.session.collection.pictures) for path in paths}


def test_the_printed_command_trains_on_the_labels_and_the_photos_are_untouched(tmp_path, options, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = album(tmp_path / "-my 'photos'" / "DCIM", {"r": "red", "b": "blue"}, labeled=0, unlabeled=6).parent
    shutil.copy(root / "DCIM/unlabeled/red-0.png", root / "DCIM/unlabeled/z.png")
    (root / "DCIM/unlabeled").rename(root / "DCIM/100")
    before = {file: file.stat().st_mtime_ns for file in [root, *root.rglob("*")]}
    view = label(root.name, **options)
    assert view.path == tmp_path / "-my 'photos'-labels.csv"
    assert view.session.progress()["labeled"] == 0
    for item in batch(view.session):
        put(view.session, item["id"], "$(red)" if "red" in item["path"] else "=blue")
    assert saved(view.path)["DCIM/100/z.png"] == "$(red)"
    assert CliRunner().invoke(cli.app, shlex.split(view.session.progress()["command"])[1:]).exit_code == 0
    assert pd.read_csv("result/predictions.csv")["label"].value_counts().to_dict() == {"$(red)": 7, "'=blue": 6}
    assert {file: file.stat().st_mtime_ns for file in [root, *root.rglob("*")]} == before


def test_labels_of_folders_and_tables_join_the_file_and_corrections_outlast_them(tmp_path, options):
    root = album(tmp_path / "photos", {"r": "red", "b": "blue"}, labeled=2, unlabeled=2)
    view = label(root, **options)
    rows = rows_by_path(view)
    put(view.session, rows["r/0.png"], "b", was="r")
    put(view.session, rows["unlabeled/red-0.png"], "new")
    table = pd.DataFrame({"file": ["blue-1.png", "r/0.png"], "label": ["B", "r"]})
    label(root, table, **options)
    expected = {"r/0.png": "b", "r/1.png": "r", "b/0.png": "b", "b/1.png": "b"}
    expected |= {"unlabeled/red-0.png": "new", "unlabeled/blue-1.png": "b"}
    assert Inventory.of(root, view.path).labels == expected

    corrected = pd.DataFrame({"file": ["blue-1.png", "r/0.png", "r/1.png"], "label": ["r", "r", "new"]})
    (root / "b/1.png").unlink()
    (root / "unlabeled/red-0.png").unlink()
    del expected["b/1.png"]
    kept, stray = label(root, corrected, **options).session.progress()["notes"]
    assert ("'r/0.png'" in kept, "1, such as unlabeled/red-0.png" in stray) == (True, True)
    assert saved(view.path) == expected | {"unlabeled/blue-1.png": "r", "r/1.png": "new"}
    shutil.copy(view.path, tmp_path / "mine.csv")
    assert label(root, tmp_path / "mine.csv", **options).path == tmp_path / "mine.csv"


def test_folders_that_are_no_classes_are_taken_back_and_stay_so(tmp_path, options):
    root = album(tmp_path / "photos", {"May": "red", "June": "blue"})
    assert "--no-folder-labels" in label(root, **options).session.progress()["notes"][0]
    view = label(root, folder_labels=False, **options)
    put(view.session, 0, "cat")
    progress = label(root, **options).session.progress()
    assert progress["classes"] == [("cat", 1)]
    assert "--no-folder-labels" in progress["command"]


def test_images_that_fit_holds_out_are_not_shown_and_broken_ones_are_named(tmp_path, options):
    root = album(tmp_path / "photos" / "train", {"r": "red", "b": "blue"}, labeled=1, unlabeled=1).parent
    picture(root / "test/r/9.png", "red", 9)
    picture(root / "test/8.png", "red", 8)
    (root / "train/r/empty.png").touch()
    view = label(root, **options)
    assert [path for path in rows_by_path(view) if not path.startswith("train/")] == []
    assert Inventory.of(root, view.path).held_out == {"test/r/9.png": "r"}
    assert "train/r/empty.png: empty file" in view.session.progress()["notes"][-1]


def test_a_table_that_is_not_ours_is_never_written_to(tmp_path, options):
    root = album(tmp_path / "photos", {"r": "red"})
    (tmp_path / "photos-labels.csv").write_text("file,label\nr/0.png,cat\n")
    with pytest.raises(ReliaMatchError, match="pass it as --labels"):
        label(root, **options)
    with pytest.raises(ReliaMatchError, match=r"Could not (read|write)"):
        label(root, out=tmp_path / "photos-labels.csv" / "below.csv", **options)
    view = label(root, tmp_path / "photos-labels.csv", out=tmp_path / "new.csv", **options)
    assert saved(view.path) == {"r/0.png": "cat"}
    assert not store.is_label_file(tmp_path / "photos-labels.csv")


def test_suggestions_filled_in_are_all_that_the_next_fit_needs(tmp_path, options):
    root = album(tmp_path / "photos", {"r": "red", "b": "blue"}, labeled=0, unlabeled=30)
    table = pd.DataFrame({"file": ["red-0", "red-1", "blue-0", "blue-1"], "label": ["=r", "=r", "b", "b"]})
    first = photos.fit(root, table, out=tmp_path / "result", **options)
    rows = pd.read_csv(file := first.folder / "suggestions.csv").fillna("")
    assert rows["label"].tolist() == [""] * 48 + ["b", "b", "'=r", "'=r"]
    assert rows["path"].is_unique
    assert rows["suggested"][:48].tolist() == ["'=r" if "red" in path else "b" for path in rows["path"][:48]]
    assert rows["path"][0].rpartition("/")[2] in first.report.read_text(encoding="utf-8")

    rows.loc[0, "label"] = "new"
    rows.to_csv(file, index=False)
    assert Inventory.of(root, file).labels == first.inventory.labels | {rows["path"][0]: "new"}
    with pytest.raises(ReliaMatchError, match="has been edited"):
        photos.fit(root, file, out=first.folder, **options)


def test_the_widget_answers_by_message_and_keeps_no_picture_in_its_state(tmp_path, options, monkeypatch):
    view, sent = label(album(tmp_path / "photos", {"r": "red"}), **options), []
    monkeypatch.setattr(view, "send", sent.append)
    view._handle_custom_msg({"ticket": "t", "request": {"action": "picture", "id": 0}}, [])
    assert sent[0]["ticket"] == "t"
    assert sent[0]["reply"]["picture"].startswith("data:image/jpeg;base64,/9j/")
    assert "base64" not in str(view.get_state())


# ----- The benchmark


def test_the_benchmark_spends_exactly_its_labels_and_counts_the_random_ones():
    features, truth = blobs([40, 40, 40])
    played = list(benchmark.play(partial(benchmark.by_view, Guide(features), 0.02), truth, 12))
    assert [(count, (labels >= 0).sum(), len(drawn)) for count, labels, drawn in played] == [
        (2, 6, 0),
        (3, 9, 0),
        (5, 15, 1),
        (10, 30, 3),
    ]


def test_the_benchmark_gives_a_set_the_setting_that_won_elsewhere():
    rows = [("a", "x", 0), ("a", "y", 9), ("b", "x", 2), ("b", "y", 1)]
    kept = benchmark.left_out(pd.DataFrame(rows, columns=["set", "setting", "error"]).assign(rule="view"))
    assert kept["error"].tolist() == [9, 2]


def test_a_notebook_can_show_the_signature_of_label():
    assert "labels" in inspect.signature(photos.label).parameters
