"""From an experiment's rows to its runs. The rows are listed in its notebook, and nowhere else."""

from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from reliamatch.config import Settings
from reliamatch.controls import control
from reliamatch.experiments import WHOLE_PAPER, cells
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.results import key
from reliamatch.identity.syntax import digest

Rows = Iterable[tuple[str, Settings]]  # a row's name, and its settings at seed 0


def load(target: str, *tags: str) -> SimpleNamespace:
    """What a notebook's `runs` cell defines, and its cells with these tags. This needs no Jupyter."""
    path, namespace = cells.source(target), {"__name__": "__main__"}
    for tag in ("runs", *tags):
        for cell in cells.tagged(path, tag):
            exec(compile(cell, f"<{path.name}>", "exec"), namespace)
    return SimpleNamespace(**namespace)


def seed_by_seed(settings: Settings, row: Settings) -> tuple[bool, int]:
    """So that an interrupted queue leaves whole tables. Baselines, and controls that only they need, come last."""
    return row.method not in ("reliamatch", "reliamatch-plus", "supervised"), settings.seed


def runs_of(rows: Rows, asked: Parameters, priority: Callable[..., Any] = seed_by_seed) -> list[Settings]:
    """Every seed of every row and of its control, once. Runs of equal priority keep the rows' order."""
    pairs = [(asked.with_code(settings), row) for _, row in rows for settings in (row, control_of(row))]
    seeded = [(settings.replace(seed=seed), row) for settings, row in pairs for seed in range(asked.seed_count)]
    return list({key(run): run for run, _ in sorted(seeded, key=lambda pair: priority(*pair))}.values())


def control_of(settings: Settings) -> Settings:
    """A row that trains on the labels alone is its own control."""
    return settings if settings.method == "supervised" else control(settings)


def name_of(stem: str, rows: Rows) -> str:
    """A file name that only these rows get."""
    return f"{stem}-{digest(key(settings) for _, settings in rows)[:6]}"


def runs(targets: Sequence[str], asked: Parameters) -> list[Settings]:
    """The runs of these notebooks. The first may order them with a `priority` of its own."""
    loaded = [load(target) for target in targets or WHOLE_PAPER]
    rows = [row for notebook in loaded for row in notebook.rows(asked)]
    return runs_of(rows, asked, getattr(loaded[0], "priority", seed_by_seed))
