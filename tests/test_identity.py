"""Edited code never gets an old run back, and unedited code always does."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
from functools import partial

import pytest
import torch

import reliamatch
from reliamatch import recipe
from reliamatch.config import ALGORITHM_VERSION
from reliamatch.identity import package
from reliamatch.identity.own import describe
from reliamatch.recipes import with_own_code

MINE = '''
import functools, logging, random
import numpy as np, torch, reliamatch

LIMIT, rng, unseeded, log = 0.5, np.random.default_rng(1), np.random.default_rng(), logging.getLogger("mine")
older, plain, calls = np.random.RandomState(2), random.Random(3), []

@functools.cache
def offset():
    return 0.25

@torch.no_grad()
def mine(features, probabilities, anchors):
    """Keeps the confident ones."""
    from helper import top
    calls.append([rng.random(), unseeded.random(), older.rand(), plain.random(), offset(), log.name])  # a log
    return top(probabilities) > LIMIT

class Mine(reliamatch.Method):
    id = "mine"
    start = 0.75

    @property
    def weight(self):
        return 1.5
'''
HELPER = "def top(probabilities):\n    return probabilities.amax(dim=1)\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes the two files with one edit, and imports them afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(reliamatch.Method, "registry", reliamatch.methods())

    def forget():
        sys.modules.pop("mine", None), sys.modules.pop("helper", None)

    def write_and_import(old="", new="", fresh=True):
        for name, text in ("mine", MINE), ("helper", HELPER):
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
        if fresh:
            forget()
        importlib.invalidate_caches()
        return importlib.import_module("mine")

    yield write_and_import
    forget()


def identity(module):
    return describe(module.mine), describe(module.Mine)


@pytest.mark.parametrize(
    "edit",
    [
        ("0.5", "0.6"),
        ("amax", "amin"),
        ("> LIMIT", "< LIMIT"),
        ("0.25", "0.3"),
        ("1.5", "0"),
        ("0.75", "0.7"),
        ("rng(1)", "rng(9)"),
        ("State(2)", "State(9)"),
        ("Random(3)", "Random(9)"),
    ],
)
def test_an_edit_changes_the_identity(load, edit):
    assert identity(load()) != identity(load(*edit))


@pytest.mark.parametrize("edit", [("# a log", "# kept"), ("Keeps the", "Admits all"), ("\nLIMIT", "\n\n\nLIMIT")])
def test_a_comment_a_docstring_or_a_moved_line_does_not(load, edit):
    assert identity(load()) == identity(load(*edit))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_a_lazy_import_counts_as_what_it_imports(load, monkeypatch):
    lazy = "lazy from helper import top\n" + MINE.replace("    from helper import top\n", "")
    monkeypatch.setitem(globals(), "MINE", lazy)
    assert identity(load("lazy from", "from")) == identity(load()) != identity(load("amax", "amin"))


def test_another_process_finds_the_same_identity(load, tmp_path):
    here = identity(load())
    script = "import mine; from reliamatch.identity.own import describe as d; print(d(mine.mine), d(mine.Mine))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(package.PACKAGE.parent)])}
    assert tuple(subprocess.check_output([sys.executable, "-Bc", script], env=environment, text=True).split()) == here


def test_code_that_was_edited_but_not_reloaded_does_not_pass_for_the_edit(load):
    identity(load())
    stale = identity(load("> LIMIT", "<= LIMIT", fresh=False))
    assert stale != identity(load("> LIMIT", "<= LIMIT"))


def test_a_filter_that_keeps_a_log_finds_its_run_again(load, tmp_path, cpu):
    module, settings = load(), recipe(images=1280, rounds=2, curve_points=2)
    first = reliamatch.run(settings, tmp_path, filters=[module.mine], runtime=cpu)
    assert reliamatch.run(settings, tmp_path, filters=[module.mine], runtime=cpu) == first and len(module.calls) == 1
    module.LIMIT = 0.9
    assert with_own_code(settings, [module.mine]) != first.settings


def test_code_without_source_and_bound_values_count_too():
    def typed(text):
        namespace = {"__name__": "__main__"}
        exec(text, namespace)
        return describe(namespace["mine"])

    assert typed("def mine(p): return p > 1") == typed("#\ndef mine(p): return p > 1") != typed("def mine(p): return p")
    low, high = (lambda p: p > 0.5), (lambda p: p > 0.6)
    assert describe(low) != describe(high)
    assert describe(partial(torch.gt, other=torch.ones(2))) != describe(partial(torch.gt, other=torch.zeros(2)))


def test_the_training_code_is_the_released_one():
    assert json.loads(package.RELEASED.read_text()) == {"algorithm": ALGORITHM_VERSION} | package.digests(
        package.SHARED + package.METHODS
    ), "If the change moves any weight under the same settings, raise ALGORITHM_VERSION. Then run `make pin`."


def test_edits_to_the_package_mark_the_runs_that_they_can_change(tmp_path):
    shutil.copytree(package.PACKAGE, tmp_path / "reliamatch", ignore=shutil.ignore_patterns("__pycache__"))
    new = "from reliamatch.method import Method\nclass New(Method):\n    id = 'new'\n    scale = 1\n"
    (tmp_path / "reliamatch" / "baselines" / "new.py").write_text(new)
    script = """
        import json, pathlib
        from reliamatch.recipes import recipe, with_own_code

        def marks(name=None, old="", new=""):
            path = pathlib.Path("reliamatch", name or "loop.py")
            text = path.read_text(encoding="utf-8")
            path.write_text(text.replace(old, new), encoding="utf-8")
            found = [with_own_code(recipe(method)).edited_code for method in ("reliamatch", "flexmatch", "new")]
            path.write_text(text, encoding="utf-8")
            return found

        print(json.dumps([
            marks(),
            marks("method.py", "# a footnote", "# a remark"),
            marks("baselines/new.py", "scale = 1", "scale = 0"),
            marks("baselines/fixmatch.py", "unlabeled.mean()", "unlabeled.sum()"),
            marks("method.py", "return F.cross_entropy", "return 0 * F.cross_entropy"),
            marks(),
        ]))
    """
    command, environment = [sys.executable, "-Bc", textwrap.dedent(script)], os.environ | {"PYTHONPATH": ""}
    clean, comment, *edited, reverted = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))
    assert clean == comment == reverted and clean[:2] == ["", ""] and clean[2].startswith("new:")
    changed = [[mark != before for mark, before in zip(marks, clean, strict=True)] for marks in edited]
    assert changed == [[False, False, True], [False, True, False], [True, True, True]]
