"""Records, identity, and runs that are interrupted."""

import csv
import json
import signal
import subprocess
import sys

import pytest
import torch

import reliamatch
from reliamatch import Loop, ReliaMatchError, Settings, TimeLimit, recipe
from reliamatch.engine import storage
from reliamatch.experiments.records import read_record
from reliamatch.experiments.run import SPLIT_FORMAT, model_path
from reliamatch.experiments.tuning import trial

QUICK = {"images": 9_000, "rounds": 3, "tau0": 0.8, "curve_points": 9}


def outcome(record):
    """A record without its clock readings."""
    return record.model_dump(include={"id", "test_error", "rounds", "stopped"}), [p.loss for p in record.curve]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, cpu):
    out = tmp_path_factory.mktemp("unbroken")
    return out, reliamatch.run(recipe(**QUICK), out, runtime=cpu)


def test_a_run_leaves_its_record_split_and_model(unbroken, digits, cpu):
    out, record = unbroken
    assert reliamatch.read_records(out) == [record]
    assert (
        reliamatch.load_model(model_path(out, record.settings, record.id), cpu).error(*digits.test) == record.test_error
    )
    split = storage.load_tree(out / "demo" / "splits" / f"{record.fingerprint}.safetensors", *SPLIT_FORMAT)
    assert split["labeled"].equal(digits.split["labeled"])
    first, second, _ = record.rounds
    assert [stage.name for stage in first.stages] == ["pool", "similarity", "agreement", "confidence"]
    assert sum(first.stages[-1].kept) == second.labeled - 30
    assert {"ratio", "label_change", "confidence_change", "sigmoid"} <= set(second.thresholds)


@pytest.mark.parametrize("method", ["reliamatch", "reliamatch-plus"])
def test_pausing_after_every_block_changes_nothing(tmp_path, cpu, method):
    settings, pauses = recipe(method, **QUICK), 0
    while True:
        try:
            record = reliamatch.run(settings, tmp_path / "paused", runtime=cpu, time_limit=0)
            break
        except TimeLimit:
            pauses += 1
    assert pauses >= 8
    assert outcome(record) == outcome(reliamatch.run(settings, tmp_path / "unbroken", runtime=cpu))


def interrupt_in_round_two(progress):
    if progress.round == 2:
        signal.raise_signal(signal.SIGINT)


def test_ctrl_c_resumes_inside_the_round(tmp_path, cpu, unbroken, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        reliamatch.run(recipe(**QUICK), tmp_path, runtime=cpu, on_progress=interrupt_in_round_two)
    seen = []
    record = reliamatch.run(recipe(**QUICK), tmp_path, runtime=cpu, on_progress=seen.append)
    assert seen[0].round == 2
    assert outcome(record) == outcome(unbroken[1])


KILLED_WHILE_SAVING = """
import os, signal, sys, torch, reliamatch
from reliamatch.engine import supervisor
torch.set_num_threads(1)
supervisor.CHECKPOINT_SECONDS = 0
def watch(progress):
    if progress.round == 3:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
reliamatch.run(reliamatch.recipe(**{}), sys.argv[1], runtime=reliamatch.Runtime.detect("cpu"), on_progress=watch)
"""


def test_sigkill_in_the_middle_of_a_write_loses_only_that_block(tmp_path, cpu, unbroken):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING.format(QUICK), tmp_path], check=False)
    assert killed.returncode == -signal.SIGKILL
    seen = []
    record = reliamatch.run(recipe(**QUICK), tmp_path, runtime=cpu, on_progress=seen.append)
    assert seen[0].round == 3
    assert outcome(record) == outcome(unbroken[1])
    assert not list(tmp_path.rglob("*.partial"))


def test_a_full_disk_keeps_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "file", resource.getrlimit(resource.RLIMIT_FSIZE)
    storage.write_atomically(path, "old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(ReliaMatchError, match="Could not write"):
            storage.write_atomically(path, bytes(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_next_write_clears_what_a_killed_one_left(tmp_path):
    for name in ".a[1].0123abcd.partial", ".a[1].csv.0123abcd.partial":
        (tmp_path / name).touch()
    storage.write_atomically(tmp_path / "a[1]", "new")
    assert sorted(file.name for file in tmp_path.iterdir()) == [".a[1].csv.0123abcd.partial", "a[1]"]


def test_of_two_writers_at_once_neither_fails(tmp_path, monkeypatch):
    def overtake(_):
        monkeypatch.undo()
        storage.write_atomically(tmp_path / "file", "second")

    monkeypatch.setattr("os.fsync", overtake)
    storage.write_atomically(tmp_path / "file", "first")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["second"]


def test_only_the_same_settings_and_data_resume(tmp_path, digits, cpu):
    def first_step(data=digits.data, **changes):
        return Loop(data, recipe(**QUICK | changes), runtime=cpu, checkpoints=tmp_path).trainer.step

    with pytest.raises(TimeLimit):
        Loop(digits.data, recipe(**QUICK), runtime=cpu, checkpoints=tmp_path, time_limit=0).finish()
    assert first_step() > 0
    assert first_step(learning_rate=0.09) == first_step(seed=1) == 0
    assert first_step(reliamatch.load_benchmark("digits", seed=1).data) == 0


def test_a_finished_run_is_reused_and_an_ablation_shares_only_its_first_round(unbroken, tmp_path, cpu):
    (out, record), seen = unbroken, []
    assert reliamatch.run(recipe(**QUICK), out, on_progress=seen.append) == record
    assert not seen
    (shared,) = out.glob("demo/checkpoints/*.first-round.safetensors")
    storage.write_atomically(tmp_path / "with" / shared.relative_to(out), shared.read_bytes())
    ablation = recipe(**QUICK, feature_filter=False)
    sharing = reliamatch.run(ablation, tmp_path / "with", runtime=cpu, on_progress=seen.append)
    assert seen[0].round == 2
    assert outcome(sharing) == outcome(reliamatch.run(ablation, tmp_path / "alone", runtime=cpu)) != outcome(record)


def test_a_trial_is_repeatable_from_its_row_and_has_no_test_error(tmp_path, cpu):
    error = trial(recipe("supervised", images=640), tmp_path / "tuning.csv", runtime=cpu)
    (row,) = csv.DictReader((tmp_path / "tuning.csv").read_text().splitlines())
    again = reliamatch.run(Settings(**json.loads(row["settings"])), tmp_path, runtime=cpu, test=False)
    assert (again.validation_error, again.test_error) == (error, None)
    assert "test_error" not in row


def test_damaged_files_pickles_and_later_formats_are_refused(unbroken, tmp_path):
    path = tmp_path / "file"
    torch.save({"weights": torch.ones(1)}, path)
    for reader in reliamatch.load_model, read_record:
        with pytest.raises(ReliaMatchError, match="not a readable"):
            reader(path)
    path.write_text(json.dumps(unbroken[1].model_dump() | {"format": "reliamatch-record/99"}))
    with pytest.raises(ReliaMatchError, match="upgrade"):
        read_record(path)
