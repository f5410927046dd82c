"""The ONNX file, and copies of images in a folder for each class."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from photo_files import COLOURS, album, picture, save_backbone
from PIL import Image
from typer.testing import CliRunner

from reliamatch import ReliaMatchError, cli, photos
from reliamatch.errors import WriteFailed
from reliamatch.photos import onnx_export
from reliamatch.photos.sorting import check_copy_target, copy_into_classes, folder_names

CLASSES = {"=1+1": "red", "猫 <b>": "green", "NA": "blue"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("deploying")
    backbone = save_backbone(home / "backbone", depth=1, global_pool="avg")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELIAMATCH_CACHE", str(home / "cache"))
        photos.fit(album(home / "photos", CLASSES), out=home / "result", backbone=backbone, image_size=32)
        yield home


@pytest.fixture(scope="module")
def session_of():
    return pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15").InferenceSession


@pytest.fixture(scope="module")
def exported(home, session_of):
    assert "checked in onnxruntime" in CliRunner().invoke(cli.app, ["export", str(home / "result")]).output
    return home / "result.onnx"


def test_the_file_gives_what_predict_gives_at_any_size(home, exported, session_of):
    for number, size in enumerate([(32, 32), (7, 90), (301, 200)]):
        for colour in COLOURS:
            picture(home / "new" / f"{colour}-{number}.png", colour, 50 + number, size)
    expected, session = photos.predict(home / "result", home / "new"), session_of(exported)
    for row in expected.itertuples():
        label, probabilities = session.run(None, {"images": np.asarray(Image.open(home / "new" / row.path))[None]})
        assert (label[0], probabilities.max()) == (row.label, pytest.approx(row.confidence, abs=0.02))
    assert set(expected["label"]) == set(CLASSES)


@given(st.integers(1, 200), st.integers(1, 200))
def test_the_file_resizes_as_pillow_does(session_of, height, width):
    shape = "float[batch, 3, 32, 32]"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g ({shape} resized) => ({shape} out) {{ out = Identity (resized) }}'
    )
    onnx_export._resize_input(model, 32)
    # Away from black and white. There the order of the two passes matters, and that differs between Pillow's releases.
    noise = np.random.default_rng([height, width]).integers(64, 192, (height, width, 3), dtype=np.uint8)
    (found,) = session_of(model.SerializeToString()).run(None, {"images": noise[None]})
    gaps = np.abs(found[0].transpose(1, 2, 0) - Image.fromarray(noise).resize((32, 32), Image.Resampling.BICUBIC))
    assert gaps.max() <= 2
    assert gaps.mean() < 0.4


def test_the_file_is_valid_describes_itself_and_names_no_folder(home, exported, session_of):
    onnx.checker.check_model(exported, full_check=True)
    facts = session_of(exported).get_modelmeta().custom_metadata_map
    assert (facts["format"], facts["image_size"]) == ("reliamatch-onnx/1", "32")
    assert json.loads(facts["classes"]) == ["=1+1", "NA", "猫 <b>"]
    assert not re.search(rb"\.py\b|site-packages|" + re.escape(bytes(home)), exported.read_bytes())


def test_the_manuals_example_runs_without_torch(home, exported):
    page = (Path(__file__).parents[1] / "docs" / "deploying.md").read_text(encoding="utf-8")
    (code, *_) = re.findall(r"```python\n(.*?)```", page, re.S)
    picture(home / "photo.jpg", "blue", size=(300, 200))
    code = f"import sys; sys.modules['torch'] = sys.modules['reliamatch'] = None\n{code}"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=home, text=True).split()[0] == "NA"


def test_only_an_earlier_export_is_replaced(home, exported):
    onnx_export._check_target(exported)
    for target in home / "result" / "predictions.csv", home / "photos":
        with pytest.raises(ReliaMatchError, match="not written by `reliamatch export`"):
            onnx_export.export(home / "result", target)
    with pytest.raises(ReliaMatchError, match="not a result"):
        onnx_export.export(home / "photos")


def test_a_file_that_disagrees_with_the_model_is_refused(home, exported, cpu):
    other = onnx_export.open_pretrained(str(home / "result" / "model"), None, cpu, list(CLASSES))
    other.backbone.head.weight.data *= -1
    with pytest.raises(ReliaMatchError, match="Nothing is written"):
        onnx_export._verify(exported.read_bytes(), other)


@given(st.lists(st.text(max_size=6), unique=True, max_size=6))
@example(["..", "../up", "a/b", "a_b", "A:b", "/", "nul", "COM1.txt", ".hidden", "é" * 200, "end."])
def test_each_class_gets_a_plain_folder_of_its_own(classes):
    names = folder_names(classes)
    assert len({name.lower() for name in names.values()}) == len(classes)
    for name in names.values():
        assert re.fullmatch(r'(?![. ]|(?i:nul|com1)\b)[^<>:"/\\|?*\x00-\x1f]+(?<![. ])', name)
        assert len(name.encode()) < 140
    assert all(names[name] == name for name in classes if name == "a_b")


def test_predict_sorts_copies_and_checks_the_folder_first(home, tmp_path):
    album(tmp_path / "new", CLASSES, labeled=0, unlabeled=1)
    words = ["predict", home / "result", tmp_path / "new", "--copy-to", tmp_path / "sorted", "--out"]
    assert CliRunner().invoke(cli.app, list(map(str, [*words, tmp_path / "1.csv"]))).exit_code == 0
    copies = {path.relative_to(tmp_path / "sorted").as_posix() for path in (tmp_path / "sorted").rglob("*.png")}
    assert copies == {"=1+1/unlabeled/red-0.png", "猫 _b_/unlabeled/green-0.png", "NA/unlabeled/blue-0.png"}
    again = CliRunner().invoke(cli.app, list(map(str, [*words, tmp_path / "2.csv"])))
    assert "not an empty folder" in str(again.exception)
    assert not (tmp_path / "2.csv").exists()


def test_copies_keep_their_paths_and_appear_all_or_none(tmp_path):
    root, target = album(tmp_path / "photos", {"May": "red", "June": "blue"}, labeled=1), tmp_path / "sorted"
    rows = [("May/0.png", "../cat", "accepted"), ("June/0.png", "../cat", "review"), ("gone.png", "", "unreadable")]
    table = pd.DataFrame(rows, columns=["path", "label", "status"])
    with pytest.raises(WriteFailed):
        copy_into_classes(root, table.assign(label="dog", status="review"), ["dog"], target)
    check_copy_target(target, root)
    copy_into_classes(root, table, ["../cat", "dog"], target)
    copies = {path.relative_to(target).as_posix(): path.read_bytes() for path in target.rglob("*.png")}
    assert copies == {f"_._cat/{path}": (root / path).read_bytes() for path in ("May/0.png", "June/0.png")}
    for place, message in (target, "not an empty folder"), (root / "sorted", "only read"):
        with pytest.raises(ReliaMatchError, match=message):
            check_copy_target(place, root)
