import errno
import os
import shutil
import subprocess
import sys

import pytest
import torchvision
from filelock import FileLock
from made_up import record

from reliamatch import ReliaMatchError, Runtime, read_records, recipe
from reliamatch.engine.trainer import Trainer
from reliamatch.experiments import cells, worker
from reliamatch.experiments import queue as queue_module
from reliamatch.experiments.cost import Costs
from reliamatch.experiments.merge import NOT_TAKEN, UNCOMMITTED, merge_checkpoints, merge_records
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.queue import Queue
from reliamatch.experiments.results import Results, key
from reliamatch.experiments.targets import runs

TINY = "images=3200, batch_size=32, rounds=2, curve_points=2"


def queue_in(out, target="table1", **changes):
    asked = Parameters(**{"budget": "demo", "seeds": 1, "settings": TINY, "out": out, "devices": "cpu"} | changes)
    return Queue(runs([target], asked), asked)


@pytest.fixture
def spans(monkeypatch):
    """The first step of each stretch of training."""
    started, train = [], Trainer.train

    def watched(self, labeled, span, pause_every):
        if self.step < span.steps.stop:
            started.append((self.settings.method, self.step))
        return train(self, labeled, span, pause_every)

    monkeypatch.setattr(Trainer, "train", watched)
    return started


def test_only_what_is_missing_is_trained_and_ablations_share_their_first_round(tmp_path, spans):
    queue_in(tmp_path).train()
    table3 = queue_in(tmp_path, "table3")
    assert len(table3.missing()) == 4
    assert "4 to train, about" in table3.plan()
    table3.train()
    assert spans.count(("reliamatch", 0)) == 1
    assert not table3.missing() and not any(found.shared_device for found in read_records(tmp_path))


def test_shipped_records_count_only_on_request(tmp_path, monkeypatch):
    wanted = queue_in(tmp_path).runs
    monkeypatch.setattr(queue_module, "shipped", lambda: Results(record(run, 9.0) for run in wanted))
    assert queue_in(tmp_path).missing() == wanted
    assert queue_in(tmp_path, shipped=True).missing() == []


def test_a_missing_data_set_is_named_and_the_others_still_run(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(torchvision.datasets.SVHN, "download", offline)
    queue = queue_in(tmp_path, datasets="svhn,digits", data=tmp_path / "data")
    queue.train()
    assert {run.dataset for run in queue.missing()} == {"svhn"}
    with pytest.raises(ReliaMatchError, match=r"incomplete.*train_32x32.mat.*data"):
        queue.check()


def test_a_full_disk_stops_the_queue_and_the_next_one_recovers(tmp_path, spans, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    queue_in(tmp_path).train()
    finished, queue = read_records(tmp_path), queue_in(tmp_path, seeds=3)
    spans.clear()
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        queue.train()
    with pytest.raises(ReliaMatchError, match=r"4 runs failed.*No space left.*resumes"):
        queue.check()
    assert len(spans) == 1 and read_records(tmp_path) == finished
    queue.train()
    assert not queue.missing() and not queue.failures


def test_a_results_folder_that_cannot_be_made_gets_one_line(tmp_path, capsys):
    (tmp_path / "file").touch()
    queue = queue_in(tmp_path / "file")
    queue.train()
    assert "Could not write" in queue.failures[0] and not capsys.readouterr().err


def test_a_paused_run_moves_to_another_folder_and_ends_as_an_unbroken_one(tmp_path, spans, capsys):
    first, second = queue_in(tmp_path / "first"), queue_in(tmp_path / "second")
    run = first.runs[0]
    assert worker.Station(first.asked, "cpu", deadline=0, shared=False).attempt(run, lambda _: None).state == "paused"
    late = queue_in(tmp_path / "first", time_limit=1e-9)
    late.train()
    late.check()
    assert "The same command resumes" in capsys.readouterr().out and late.missing() == late.runs

    assert merge_checkpoints(first.asked.out, second.asked.out)["checkpoints added"] >= 1
    assert not merge_checkpoints(first.asked.out, second.asked.out)
    second.train()
    assert spans.count(("reliamatch", 0)) == 1
    unbroken = queue_in(tmp_path / "unbroken")
    unbroken.train()
    assert second.results().find(run).rounds == unbroken.results().find(run).rounds


@pytest.mark.parametrize("lock", ["claim", "first-round"])
def test_a_run_that_another_command_holds_is_left_until_it_is_free(tmp_path, spans, lock):
    queue = queue_in(tmp_path)
    held = queue.runs[0] if lock == "claim" else queue.runs[0].without_filters()
    with FileLock(tmp_path / "demo" / "checkpoints" / f"{key(held)}.{lock}.lock"):
        station = worker.Station(queue.asked, "cpu", deadline=float("inf"), shared=False)
        assert [station.attempt(run, lambda _: None).state for run in queue.runs[:2]] == ["busy", "done"]
    assert spans == [("supervised", 0)]


def test_workers_share_a_device_and_outlive_a_failure_and_a_death(tmp_path, monkeypatch):
    queue = queue_in(tmp_path, "table3", workers=2)
    doomed, failing = queue.runs[0].replace(seed=7), queue.runs[0].replace(labels=5)
    queue.runs[:0] = [doomed, failing]
    start = worker.Worker.start

    def start_and_kill(self, settings):
        start(self, settings)
        if settings == doomed:
            self.process.kill()

    monkeypatch.setattr(worker.Worker, "start", start_and_kill)
    queue.train()
    assert queue.missing() == [doomed, failing]
    assert all(found.shared_device for found in read_records(tmp_path))
    with pytest.raises(ReliaMatchError, match="2 runs failed") as incomplete:
        queue.check()
    assert "process ended" in str(incomplete.value) and "labels, not 5" in str(incomplete.value)


def test_the_command_runs_from_a_bare_copy_without_jupyter(tmp_path):
    shutil.copytree(queue_module.__file__.rpartition("experiments")[0], tmp_path / "reliamatch")
    shutil.copytree(cells.FOLDER, tmp_path / "notebooks")
    for absent in ("papermill", "nbformat", "jupyter_client", "IPython", "submitit", "seaborn"):
        (tmp_path / f"{absent}.py").write_text("raise ImportError")
    words = ["queue", "table1", "--budget", "demo", "--seeds", "1", "--settings", "images=3200", "--no-compile"]
    command = [sys.executable, "-m", "reliamatch", *words, "--devices", "cpu"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, check=True)
    printed = done.stdout.decode().replace(os.linesep, "\n")
    assert b"leaked" not in done.stderr  # triton's report, if the collector is frozen on the way out
    assert printed.startswith("Budget demo: 2 runs, 0 done, 2 to train, about") and "\r" not in printed
    assert len(read_records(tmp_path / "paper_results" / "local")) == 2


def test_costs_come_from_runs_that_had_this_hardware_to_themselves(cpu, monkeypatch):
    monkeypatch.setattr("reliamatch.experiments.provenance.processor", lambda: "abacus")
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    run = recipe("reliamatch", "cpu", images=1000)
    others = [record(run, 9, "a GPU", seconds=1), record(run, 9, seconds=999, shared_device=True)]
    own = record(run, 9, seconds=70, seconds_by_activity={"compiling": 10})
    full, half = (Runtime(cpu.device, half_precision) for half_precision in (False, True))
    assert Costs([*others, own], full).seconds(run.replace(images=2000)) == pytest.approx(120)
    assert Costs(others, full, probe=False).seconds(run) is None
    assert Costs([own], half, probe=False).seconds(run) is None


def test_merging_keeps_what_is_there_and_leaves_stale_records_behind(tmp_path):
    theirs, ours, run = tmp_path / "theirs", tmp_path / "ours", recipe()
    record(run, 1.0, id="ours").save(ours)
    record(run, 2.0).save(theirs)
    record(run.replace(seed=1), 3.0).save(theirs)
    record(run.replace(seed=2), None).save(theirs)
    record(run.replace(seed=3), 4.0, algorithm=0).save(theirs)
    assert merge_records(theirs, ours)[NOT_TAKEN] == 1
    assert [found.test_error for found in read_records(ours)] == [1, 3]
    merge_records(theirs, ours, replace=True)
    assert [found.test_error for found in read_records(ours)] == [2, 3]


def test_only_records_of_committed_code_are_published(tmp_path):
    changes = [{}, {"edited_code": "method:0"}, {"custom_method": "Mine:0"}, {}, {}]
    for seed, (changed, commit) in enumerate(zip(changes, ["abc", "abc", "abc", "abc+", "unknown"], strict=True)):
        found = record(recipe(seed=seed, **changed), 5.0)
        found.environment.commit = commit
        found.save(tmp_path / "mine")
    assert merge_records(tmp_path / "mine", tmp_path / "shipped", committed_only=True)[UNCOMMITTED] == 4
    assert [found.settings.seed for found in read_records(tmp_path / "shipped")] == [0]


def test_damaged_records_and_checkpoints_are_named_and_set_aside(tmp_path):
    queue = queue_in(tmp_path)
    queue.train()
    before, (ours,) = queue.results().find(queue.runs[0]), tmp_path.glob("demo/records/*reliamatch*")
    (first_round,) = tmp_path.glob("demo/checkpoints/*.safetensors")
    first_round.write_bytes(first_round.read_bytes()[:-100])
    ours.write_bytes(b"")
    ours.with_name(f"._{ours.name}").write_bytes(b"\x00\x05\x16\x07")
    with pytest.warns(UserWarning, match=ours.name):
        assert "1 done, 1 to train" in queue.plan(probe=False)
    with pytest.warns(UserWarning, match=first_round.name):
        queue.train()
    assert queue.results().find(queue.runs[0]).rounds == before.rounds
    assert len(list(tmp_path.rglob("*.damaged-1"))) == 2


def test_a_record_of_a_later_release_is_not_taken_for_a_damaged_one(tmp_path):
    path = record(recipe(), 5.0, format="reliamatch-record/99").save(tmp_path)
    with pytest.raises(ReliaMatchError, match="upgrade"):
        read_records(tmp_path)
    assert path.exists()


def test_a_run_whose_code_changed_after_planning_is_not_trained(tmp_path, spans, monkeypatch):
    queue = queue_in(tmp_path)
    monkeypatch.setattr("reliamatch.recipes.edits", lambda method: "method:0")
    queue.train()
    assert not spans and "edited after this run was planned" in queue.failures[0]
