import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
import timm
import torch
from photo_files import album, picture, save_backbone
from PIL import Image

from reliamatch import ReliaMatchError, Runtime, cli, load_model, photos
from reliamatch.experiments import cells, notebooks
from reliamatch.photos import scanning
from reliamatch.photos.cache import CACHE_FILE
from reliamatch.photos.network import Head, feature_identity, get_head, open_pretrained, save_for_timm, set_head

CLASSES = {"=1+1": "red", "<b>": "green", "NA": "blue"}
NAMES = {colour: name for name, colour in CLASSES.items()}


@pytest.fixture(scope="module", autouse=True)
def quick(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELIAMATCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbone"), depth=1, global_pool="avg")


@pytest.fixture(scope="module")
def fit(backbone):
    return lambda root, out, **options: photos.fit(root, out=out, **{"backbone": backbone, "image_size": 32} | options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def result(tmp_path_factory, fit):
    root = album(tmp_path_factory.mktemp("photos"), CLASSES, labeled=6, unlabeled=20)
    picture(root / "NA" / "mistake.png", "red", 77)
    picture(root / "<img src=x>.png", "green", 78)
    shutil.copy(root / "NA/0.png", root / "copy.png")
    shutil.copy(picture(root / "NA/both.png", "blue", 79), root / "<b>/both.png")
    (root / "<script>.jpg").touch()
    before = contents(root)
    result = fit(root, tmp_path_factory.mktemp("result"))
    assert contents(root) == before
    return result


@pytest.fixture
def small(tmp_path):
    return album(tmp_path / "photos", {"cat": "red", "dog": "blue"}, labeled=2, unlabeled=2)


@pytest.fixture
def embedded(monkeypatch):
    """The names of the files that were decoded for embedding."""
    names, read = [], scanning.read_picture
    monkeypatch.setattr(scanning, "read_picture", lambda path, **how: names.append(path.name) or read(path, **how))
    return names


def pool_is_right(predictions):
    pool = predictions[predictions["path"].str.startswith("unlabeled/")]
    return len(pool) > 0 and list(pool["label"]) == [NAMES[path[10:].split("-")[0]] for path in pool["path"]]


def test_every_image_gets_a_row(result):
    assert pool_is_right(result.predictions)
    table = pd.read_csv(result.folder / "predictions.csv", keep_default_na=False, index_col="path")
    assert [path.removeprefix("./") for path in table.index] == result.inventory.images
    rows = table[["label", "status", "rejected_by", "note"]].T.to_dict("list")
    assert rows["./=1+1/0.png"] == ["'=1+1", "given", "", ""]
    assert rows["NA/mistake.png"] == ["NA", "given", "", "looks like =1+1"]
    assert rows["copy.png"] == ["NA", "given", "", "copy of NA/0.png"]
    assert rows["NA/both.png"] == rows["<b>/both.png"] == ["NA", "review", "conflict", "labeled both <b> and NA"]
    assert rows["<script>.jpg"] == ["", "unreadable", "", "empty file"]
    assert ((table["status"] == "review") == (table["rejected_by"] != "")).all()


def test_the_report_is_self_contained_and_names_stay_text(result):
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed(result.report.read_text(encoding="utf-8"))
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert sources and all(source.startswith("data:image/jpeg") for source in sources)
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert {"<b>", "mistake.png", "<script>.jpg: empty file", result.outcome.headline} <= set(text)
    assert str(result.inventory.root.parent) not in "".join(text)


def test_predict_and_plain_timm_agree_with_fit(result, tmp_path):
    root, path = result.inventory.root, "unlabeled/green-3.png"
    again = photos.predict(result.folder, root, out=tmp_path / "new.csv")
    pool = result.predictions["path"].str.startswith("unlabeled/")
    pd.testing.assert_frame_equal(again[pool], result.predictions[pool])

    model = timm.create_model(f"local-dir:{result.folder / 'model'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    confidence, label = model(transform(Image.open(root / path))[None]).softmax(dim=1)[0].max(dim=0)
    assert model.pretrained_cfg["label_names"][label] == "<b>"
    assert confidence.item() == pytest.approx(again.set_index("path")["confidence"][path], abs=0.02)


def test_a_rerun_embeds_only_what_changed(small, tmp_path, fit, embedded):
    options = {"out": small / "result", "cache": tmp_path / "cache"}
    first = fit(small, **options)
    embedded.clear()
    pd.testing.assert_frame_equal(fit(small, **options).predictions, first.predictions)
    (small / "unlabeled/red-0.png").rename(small / "cat/moved.png")
    assert fit(small, **options).inventory.counts == {"cat": 3, "dog": 2}
    assert embedded == []

    before = (small / "unlabeled/red-1.png").stat()
    os.utime(picture(small / "unlabeled/red-1.png", "blue", 5), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fit(small, **options).predictions.set_index("path")["label"]["unlabeled/red-1.png"] == "dog"
    assert embedded == ["red-1.png"]
    fit(small, **options, image_size=48)
    assert len(embedded) == 1 + 8


def test_an_interrupted_extraction_resumes(small, tmp_path, fit, embedded, monkeypatch):
    monkeypatch.setitem(scanning.BATCH_PIXELS, "cpu", 2 * 32**2)
    batches, as_batch = [], scanning.as_batch

    def interrupt_the_third(pictures):
        batches.append(pictures)
        if len(batches) == 3:
            raise KeyboardInterrupt
        return as_batch(pictures)

    monkeypatch.setattr(scanning, "as_batch", interrupt_the_third)
    options = {"out": tmp_path / "result", "cache": tmp_path / "cache", "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        fit(small, **options)
    assert not (tmp_path / "result").exists()
    embedded.clear()
    fit(small, **options)
    assert len(embedded) == 4


@pytest.mark.parametrize("kept", [0, 4096, 9000])
def test_a_damaged_cache_is_set_aside(small, tmp_path, kept):
    photos.check(small, cache=tmp_path)
    damaged = (tmp_path / CACHE_FILE).read_bytes()[:kept].ljust(5000, b"?")
    (tmp_path / CACHE_FILE).write_bytes(damaged)
    with pytest.warns(UserWarning, match="set aside as features-v1.sqlite.damaged-1"):
        assert photos.check(small, cache=tmp_path).counts == {"cat": 2, "dog": 2}
    assert (tmp_path / f"{CACHE_FILE}.damaged-1").read_bytes() == damaged


def test_fit_mends_a_damaged_model(small, tmp_path, fit):
    out = fit(small, tmp_path / "result").folder
    (out / "model/model.safetensors").write_text("cut")
    with pytest.raises(ReliaMatchError, match=r"model\.safetensors is missing or has changed"):
        photos.predict(out, small)
    with pytest.warns(UserWarning, match="set aside"):
        fit(small, out)
    assert (out / "model/model.safetensors.damaged-1").read_text() == "cut"
    assert list(photos.predict(out, small / "dog/0.png")[["path", "label"]].iloc[0]) == ["0.png", "dog"]


def test_corrected_predictions_are_kept_and_only_the_corrections_count(small, tmp_path, fit):
    out = fit(small, tmp_path / "result").folder
    photos.predict(out, small, out=tmp_path / "new.csv")
    for path in out / "predictions.csv", tmp_path / "new.csv":
        path.write_text(edited := path.read_text().replace("red-0.png,cat", "red-0.png,fox"))
        with pytest.raises(ReliaMatchError, match="has been edited"):
            photos.predict(out, small, out=path)
        found = photos.check(small, path)
        assert (found.counts, found.unlabeled, path.read_text()) == ({"cat": 2, "dog": 2, "fox": 1}, 3, edited)


def test_splits_are_scored_and_never_trained_on(tmp_path, fit):
    root = album(tmp_path / "photos", {"train/cat": "red", "train/dog": "blue"})
    for seed, (folder, colour) in enumerate(
        [("val/cat", "red"), ("val/cat", "blue"), ("val/dog", "blue"), ("test/dog", "blue")]
    ):
        picture(root / folder / f"{seed}.png", colour, 50 + seed)
    shutil.copy(root / "val/cat/0.png", root / "copy.png")
    result = fit(root, tmp_path / "result")
    assert "test split: 100.0% (1 of 1;" in str(result) and "val split: 66.7% (2 of 3;" in str(result)
    assert result.outcome.splits["val"].confusion.to_numpy().tolist() == [[1, 1], [0, 1]]
    assert "as dog" in result.report.read_text(encoding="utf-8")
    rows = result.predictions.set_index("path")[["label", "status", "note"]]
    assert list(rows.loc["val/cat/1.png"]) == ["cat", "given", "held out, looks like dog"]
    alone = fit(root / "train", tmp_path / "alone")
    assert (alone.folder / "model/model.safetensors").read_bytes() == (
        result.folder / "model/model.safetensors"
    ).read_bytes()


def test_predict_reads_deep_pictures_by_the_scale_of_training(tmp_path, fit):
    for seed in range(8):
        path = tmp_path / "photos" / ["cold", "warm", "unlabeled", "unlabeled"][seed % 4] / f"{seed}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        levels = 51_000 + 600 * (seed % 2) + np.random.default_rng(seed).integers(0, 200, (16, 16))
        Image.fromarray(levels.astype(np.uint16)).save(path)
    result = fit(tmp_path / "photos", tmp_path / "result")
    pool = result.predictions.query("status != 'given'")
    assert list(pool["label"]) == ["cold", "warm", "cold", "warm"]
    for row in pool.itertuples():
        alone = photos.predict(result.folder, tmp_path / "photos" / row.path, cache=tmp_path / "empty")
        assert alone["confidence"][0] == pytest.approx(row.confidence, abs=0.01)


@pytest.fixture
def full_precision(monkeypatch):
    monkeypatch.setattr(Runtime, "detect", lambda device=None: Runtime(torch.device("cpu")))


@pytest.mark.parametrize("size", [(150, 100), (900, 500)])
def test_the_manuals_timm_example_gives_what_predict_gives(small, tmp_path, fit, monkeypatch, full_precision, size):
    monkeypatch.chdir(fit(small, tmp_path / "#1" / "RESULT").folder.parent)
    grain, exif = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8), Image.Exif()
    exif[274] = 6  # turned by a quarter
    Image.fromarray(grain).save("photo.jpg", exif=exif)
    manual = (Path(__file__).parents[1] / "docs" / "own-images.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(import timm.*?)```", manual, re.S)[1], names := {})
    confidence = photos.predict("RESULT", "photo.jpg")["confidence"][0]
    assert names["logits"].softmax(dim=1).max().item() == pytest.approx(confidence, abs=1e-5)


@pytest.mark.parametrize("cached", [True, False])
def test_a_version_1_result_and_cache_predict_as_they_did(tmp_path, embedded, full_precision, cached):
    stored = shutil.copytree(Path(__file__).parent / "stored" / "photos-1", tmp_path / "stored")
    now = photos.predict(stored / "result", stored / "photos", cache=stored / "cache" if cached else tmp_path)
    then = pd.read_csv(stored / "predicted.csv")
    for column in "label", "status", "rejected_by":
        assert list(now[column]) == list(then[column].fillna(""))
    assert list(now["confidence"]) == pytest.approx(list(then["confidence"]), abs=2e-4)
    assert len(embedded) == (0 if cached else 6)


def test_a_new_fit_keeps_version_1_features_of_unchanged_pixels(tmp_path, monkeypatch, full_precision):
    stored = shutil.copytree(Path(__file__).parent / "stored" / "photos-1", tmp_path / "stored")
    sizes, as_batch = [], scanning.as_batch
    monkeypatch.setattr(scanning, "as_batch", lambda pictures: sizes.append(len(pictures)) or as_batch(pictures))
    photos.fit(stored / "photos", out=stored / "result", backbone=stored / "result/model", cache=stored / "cache")
    assert sizes == [2]  # the JPEG file and the deep one


def test_nothing_but_our_own_unchanged_files_is_replaced(small, tmp_path, fit):
    out = fit(small, tmp_path / "result").folder
    (out / "notes.txt").write_text("mine")
    fit(small, out)
    assert (out / "notes.txt").read_text() == "mine"
    (out / "predictions.csv").write_text("my corrections")
    before = contents(small) | contents(out)
    for target, message in (small, "not a result"), (small / "cat/0.png", "not a result"), (out, "has been edited"):
        with pytest.raises(ReliaMatchError, match=message):
            fit(small, target)
    for target in out / "notes.txt", out / "predictions.csv", small:
        with pytest.raises(ReliaMatchError, match="Choose another --out"):
            photos.predict(out, small, out=target)
    assert contents(small) | contents(out) == before


def test_a_half_replaced_result_is_refused_and_repaired(small, tmp_path, fit, monkeypatch):
    out, replace = fit(small, tmp_path / "result").folder, Path.replace

    def fail_on_the_exemplars(path, target):
        if target == out / "exemplars.safetensors":
            raise OSError(5, "Input/output error")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(ReliaMatchError, match="Input/output error"):
        patch.setattr(Path, "replace", fail_on_the_exemplars)
        fit(small, out, image_size=48)
    with pytest.raises(ReliaMatchError, match="missing or has changed"):
        photos.predict(out, small)
    assert len(photos.predict(fit(small, out).folder, small)) == 8


def test_a_fit_clears_what_a_killed_one_left(small, tmp_path, fit):
    (tmp_path / "out" / ".partial-k1lled_x" / "model").mkdir(parents=True)
    (tmp_path / "out" / ".partial-mine").mkdir()
    fit(small, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob(".*")] == [".partial-mine"]


def test_a_later_format_is_refused(result, tmp_path):
    (tmp_path / "reliamatch.json").write_text(json.dumps({"format": "reliamatch-result/3"}))
    with pytest.raises(ReliaMatchError, match="upgrade reliamatch"):
        photos.predict(tmp_path, result.inventory.root)


@pytest.mark.parametrize("unlabeled", [0, 20])
def test_one_label_a_class(tmp_path, fit, unlabeled):
    result = fit(album(tmp_path / "photos", CLASSES, 1, unlabeled), tmp_path / "result")
    assert "Accuracy is unknown" in str(result)
    assert pool_is_right(result.predictions) or not unlabeled


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_that_is_not_unicode(small, tmp_path, fit):
    shutil.copy(picture(small / os.fsdecode(b"caf\xe9.png"), seed=8), small / "copy.png")
    result = fit(small, tmp_path / "result")
    assert b"caf\xe9.png,cat" in (result.folder / "predictions.csv").read_bytes()
    assert "caf\ufffd.png = copy.png" in result.report.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", "mobilenetv3_small_050"])
def test_a_head_goes_into_other_architectures(tmp_path, cpu, name):
    model = open_pretrained(str(save_backbone(tmp_path, name)), 32, cpu)
    image = torch.full((1, 3, 32, 32), 50, dtype=torch.uint8)
    features, identity = model.embed(image)[0], feature_identity(model)
    head = Head(torch.ones(2, features.shape[1]), torch.tensor([1.0, 2.0]))
    set_head(model, head, ["a", "b"])
    save_for_timm(model, tmp_path / "saved")
    reopened = open_pretrained(str(tmp_path / "saved"), None, cpu, ["a", "b"])
    assert feature_identity(reopened) == identity
    assert get_head(reopened).logits(reopened.embed(image)[0]).equal(head.logits(features))
    model.save(tmp_path / "whole.safetensors")
    assert load_model(tmp_path / "whole.safetensors", cpu).probabilities(image).equal(model.probabilities(image))


def test_a_pickled_backbone_is_not_loaded(small, tmp_path, fit):
    with pytest.raises(ReliaMatchError, match=r"model\.safetensors"):
        fit(small, tmp_path / "result", backbone=save_backbone(tmp_path / "pickled", safe=False))


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["reliamatch", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code or capsys.readouterr().out

    return run


def test_the_four_commands(small, tmp_path, backbone, command):
    assert command("check", small).startswith("8 images: 4 labeled in 2 classes, 4 unlabeled")
    assert "Trained on the labels alone" in command("fit", small, "--out", tmp_path / "r", "--backbone", backbone)
    for _ in range(2):
        assert command("predict", tmp_path / "r", small / "cat", "--out", tmp_path / "p.csv").startswith("2 images")
    assert list(pd.read_csv(tmp_path / "p.csv")["label"]) == ["cat", "cat"]
    picture(tmp_path / "new/dog/0.png", "blue", 9)
    assert command("evaluate", tmp_path / "r", tmp_path / "new").startswith("Accuracy: 100.0% (1 of 1;")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check missing", "missing is not a folder"),
        ("check photos --exclude *.png", "leaves no image"),
        ("check photos --labels missing.csv", "Could not read missing.csv"),
        ("check photos --label-column a", "need a table"),
        ("fit photos/cat --out r", "two classes"),
        ("fit photos --out r --backbone resnet1", "Did you mean"),
        ("fit photos --out r --backbone wrn28_2", "no pretrained weights"),
        ("fit photos --out r --image-size 5000", "from 16 to 1024"),
        ("fit photos --out r --seed -1", "seed=-1"),
        ("fit photos --out r --precision 95", "between 0 and 1"),
        ("fit photos --out r --model label", "Did you mean 'labels'"),
        ("fit photos --out r --model pool --finetune", "cannot go with --finetune"),
        ("fit photos --out r --group-column part", "needs a table"),
        ("fit photos --out r --group-pattern (", "not a regular expression"),
        ("fit photos --out r --group-pattern part", "No labeled image has a group"),
        ("evaluate photos photos", "not a result"),
        ("predict photos photos --out p.csv", "not a result"),
    ],
)
def test_errors_are_one_line(small, command, monkeypatch, words, message):
    monkeypatch.chdir(small.parent)
    printed = command(*words.split())
    assert printed.startswith("error: ") and message in printed and "\n" not in printed
    assert list(small.parent.iterdir()) == [small]


def test_help_imports_nothing_heavy():
    code = "import sys, reliamatch.cli; print({'torch', 'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_notebook_runs_on_its_example(tmp_path, backbone):
    parameters = {"OUT": str(tmp_path / "result"), "EXAMPLE": str(tmp_path / "example"), "EXAMPLE_IMAGES": 150}
    papermill.execute_notebook(
        cells.FOLDER / "09_your_own_images.ipynb",
        tmp_path / "executed.ipynb",
        parameters | {"BACKBONE": str(backbone), "IMAGE_SIZE": 32},
        kernel_manager_class=notebooks.ThisInterpreter,
        progress_bar=False,
    )
    assert len(pd.read_csv(tmp_path / "result" / "predictions.csv")) == 150
    assert "<iframe" in nbformat.writes(nbformat.read(tmp_path / "executed.ipynb", 4))
