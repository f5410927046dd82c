"""Files in tests/stored were written by the release that introduced their format. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest

import reliamatch
from reliamatch.config import ALGORITHM_VERSION
from reliamatch.experiments.records import read_record

STORED = Path(__file__).parent / "stored"
FULL_PRECISION = reliamatch.Runtime.detect("cpu", half_precision=False)


def test_a_version_1_record_and_model_open(digits):
    record = read_record(STORED / "record-1.json")
    assert record.fingerprint == digits.fingerprint
    assert record.settings.run_id(record.fingerprint, record.algorithm) == record.id
    model = reliamatch.load_model(STORED / "model-1.safetensors", FULL_PRECISION)
    assert model.error(*digits.test) == pytest.approx(record.test_error, abs=0.21)  # one image, on another processor


def test_a_version_2_model_opens_and_predicts_as_it_did(digits):
    first, second = (reliamatch.load_model(STORED / f"model-{n}.safetensors", FULL_PRECISION) for n in (1, 2))
    assert second.predict(digits.test[0]) == [int(name) for name in first.predict(digits.test[0])]
    assert not second.mirror


def test_a_version_1_checkpoint_resumes(digits, tmp_path):
    record = read_record(STORED / "record-1.json")
    shutil.copy(
        STORED / "checkpoint-1.safetensors", tmp_path / f"{record.settings.run_id(digits.data.fingerprint)}.safetensors"
    )
    loop = reliamatch.Loop(digits.data, record.settings, runtime=FULL_PRECISION, checkpoints=tmp_path)
    assert len(loop.history.rounds) == 1
    assert loop.finish().error(*digits.test) == pytest.approx(record.test_error, abs=5)


def test_a_changed_default_needs_a_new_algorithm_version():
    """A run's identity leaves defaults out, so changing one would pass old runs off as new."""
    pinned = json.loads((STORED / f"defaults-{ALGORITHM_VERSION}.json").read_text())
    assert reliamatch.Settings(**pinned) == reliamatch.Settings()
