"""What a user asks for, and the runs that come of it."""

import os
import subprocess
import sys

import pytest

from reliamatch import ReliaMatchError, methods, recipe
from reliamatch.controls import control
from reliamatch.experiments import CHECKOUT, SHIPPED, frames
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.results import Results
from reliamatch.experiments.targets import load, name_of, runs


def ablation_rows(**namespace):
    return list(load("ablation").rows(Parameters.of_notebook({"BUDGET": "demo"} | namespace)))


@pytest.mark.parametrize("off", ["false", "False", "0", "no", 0, False])
def test_every_spelling_of_off_switches_a_filter_off(off):
    (_, full), changed, *_ = ablation_rows(FEATURE_FILTER=off)
    assert changed == ("feature_filter=false", full.replace(feature_filter=False)) and full.feature_filter


def test_the_full_method_never_gets_an_ablations_name():
    names = frames.of(ablation_rows(FEATURE_FILTER="true"), Results([])).row.tolist()
    assert names == ["ReliaMatch", "As many, by confidence alone", "Labeled images only"]


def test_switches_apply_to_each_ablation():
    rows = ablation_rows(METHOD="reliamatch-plus", ALPHA="0.25", CHANGES="tau0 = 0.5; batch_size=17, rounds=19")
    assert [name for name, _ in rows[1:3]] == ["alpha=0.25, tau0=0.5", "alpha=0.25, rounds=19, batch_size=17"]
    assert rows[1][1] == recipe("reliamatch-plus", "demo", alpha=0.25, tau0=0.5)


def test_a_baselines_option_can_be_ablated():
    name, changed = ablation_rows(METHOD="fixmatch", CHANGES="options.threshold=0.5")[1]
    assert (name, changed.options["threshold"]) == ("options.threshold=0.5", 0.5)


def test_each_ablation_gets_files_of_its_own():
    asked = [{"TAU0": 0.8}, {"TAU0": "0.8"}, {"TAU0": 0.9}, {"TAU0": 0.8, "METHOD": "reliamatch-plus"}]
    first, same, *others = (name_of("ablation", ablation_rows(**namespace)) for namespace in asked)
    assert first == same and len({first, *others}) == 3


@pytest.mark.parametrize(
    ("namespace", "advice"),
    [
        ({"BUDGET": "shrt"}, "Did you mean 'short'"),
        ({"DATASETS": "cifar10,svnh"}, "Did you mean 'svhn'"),
        ({"METHODS": "fixmach"}, "Did you mean 'fixmatch'"),
        ({"CHANGES": "feature_filtr=false"}, "Did you mean 'feature_filter'"),
        ({"THRESHOLD": "caped"}, "Did you mean 'capped'"),
        ({"FEATURE_FILTER": "flase"}, "feature_filter='flase'"),
        ({"CHANGES": "tau0"}, "such as 'tau0=0.9"),
        ({"SETTINGS": "seed=3"}, "Unknown setting 'seed'"),
        ({"SETTINGS": "options.rate=1"}, "applies to none"),
        ({"SETTINGS": "fixmatch.ema=0.1"}, "applies to none"),
        ({"METHODS": "nowhere.py:Mine"}, "a file that exists"),
        ({"TUNED": "true"}, "has not been tuned"),
        ({"SEEDS": "0"}, "seeds='0'"),
        ({"TIME_LIMIT": "soon"}, "90s, 10m or 2h"),
        ({"FILTERS": "nowhere.py:f"}, "a file that exists"),
        ({"OUT": str(SHIPPED)}, "holds the shipped records"),
        ({"_declared": ["BUDGET", "ALPHA"], "alpha": 3}, "Did you mean 'ALPHA'"),
        ({"_declared": ["BUDGET"], "FEATURE_FILTER": False}, "Unknown parameter 'FEATURE_FILTER'"),
    ],
)
def test_bad_input_gets_one_line_of_advice(namespace, advice):
    with pytest.raises(ReliaMatchError, match=advice) as refusal:
        ablation_rows(**namespace)
    assert "\n" not in str(refusal.value)


def test_time_limits_have_units():
    assert [Parameters(time_limit=text).time_limit for text in ("90", "1.5m", "2h", 7)] == [90, 90, 7200, 7]


def test_table1_is_the_method_and_its_control():
    asked = Parameters(budget="cpu", datasets="cifar10", seeds=1)
    assert (
        runs(["table1"], asked) == runs(["table2"], asked) == [recipe(m, "cpu") for m in ("reliamatch", "supervised")]
    )
    assert {run.backbone for run in runs(["table2"], asked.replace(budget="short"))} == {"cnn13"}


def test_changed_settings_keep_each_row_what_its_name_says():
    asked = Parameters(budget="cpu", methods="reliamatch,fixmatch,supervised", settings="rounds=4, labels=250")
    (_, ours), (_, fixmatch), (_, alone) = load("table1").rows(asked)[:3]
    assert [ours.rounds, fixmatch.rounds, alone.rounds, ours.labels] == [4, 1, 1, 250] and alone == control(ours)


def test_a_setting_can_be_for_every_method_for_those_with_an_option_or_for_one():
    changes = "fixmatch.ema=0.5, ema=0.25, options.weight=3, pi-model.options.weight=4"
    asked = Parameters(budget="demo", methods="fixmatch,pi-model,reliamatch", settings=changes)
    found = [(settings.ema, settings.options.get("weight")) for _, settings in load("table1").rows(asked)]
    assert found == [(0.5, 3), (0.25, 4), (0.25, None)]


def test_the_report_takes_three_seeds_of_a_row_before_the_next():
    queued = [(run.method, run.feature_filter, run.seed) for run in runs(["report"], Parameters(budget="short"))]
    first = [("reliamatch", True), ("supervised", True), ("reliamatch", False)]
    assert queued[:9] == [(*row, seed) for row in first for seed in range(3)]


def test_all_methods_come_with_their_controls_and_baselines_come_last():
    listed = runs(["table1", "table3", "table2"], Parameters(budget="short", methods="all", seeds=2))
    library = {name for name, method in methods().items() if method.__module__.startswith("reliamatch.")}
    assert {run.method for run in listed} == library
    assert all(control(run) in listed for run in listed if run.method != "supervised")
    assert all(listed.count(run) == 1 for run in listed)
    first_baseline = [run.method for run in listed].index("pseudo-label")
    seeds = [run.seed for run in listed[:first_baseline]]
    assert seeds == sorted(seeds) and not any(run.method == "reliamatch" for run in listed[first_baseline:])


def test_make_hands_every_variable_over_as_text(tmp_path):
    echo = tmp_path / "echo"
    echo.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    echo.chmod(0o755)
    odd = 'it\'s "$(shell touch made)" `touch made`; $HOME # 100%'
    command = ["make", "-sf", CHECKOUT / "Makefile", "ablation", f"PYTHON={echo}", f"OUT={odd}", "MISPELT=1"]
    environment = {"PATH": os.environ["PATH"], "FEATURE_FILTER": "no"}
    words = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).splitlines()
    assert words[:4] == ["-m", "reliamatch", "notebook", "ablation"]
    assert set(words[5::2]) == {f"OUT={odd}", "MISPELT=1", "FEATURE_FILTER=no"}
    assert not (tmp_path / "made").exists()


def test_help_imports_nothing_heavy():
    script = "import sys, reliamatch.cli; print(*{'torch', 'pandas', 'numpy', 'papermill'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
