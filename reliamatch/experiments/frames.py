"""Records as tidy DataFrames: a line for each run, and from those a line for each filter or point of a curve."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from reliamatch.config import Settings
from reliamatch.data.catalog import DATASETS
from reliamatch.engine.storage import write_atomically
from reliamatch.experiments import results as stored
from reliamatch.experiments.cost import training_seconds
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.queue import Queue
from reliamatch.experiments.records import Record
from reliamatch.experiments.results import Results, changes_from_recipe, key, spell
from reliamatch.experiments.table import NETWORKS, ROW, as_csv, listed
from reliamatch.experiments.targets import Rows, control_of

EVIDENCE = ("paper", "short", "cpu")  # the budgets that train on the paper's data sets
MEASURED = ["test_error", "validation_error", "control_error", "images_trained", "seconds"]


def of(rows: Rows, results: Results, seeds: int = 2**32, asked: Parameters | None = None) -> pd.DataFrame:
    """A line for each finished run of these rows. A row with none gets one line, whose measurements are NaN.

    `control_error` is that of the row's control on the same seed. `seconds` leaves out compiling, and is NaN for a run
    that shared its device. `settings` and `record` hold all the rest.
    """

    def found(settings: Settings) -> dict[int, Record]:
        every = results.of(asked.with_code(settings) if asked else settings)
        return {seed: record for seed, record in every.items() if seed < seeds}

    lines: dict[tuple[str, int], dict[str, Any]] = {}
    for name, settings in rows:
        line = {"row": name, "data": _data(settings), "network": _network(settings)}
        line |= settings.model_dump(include={"budget", "dataset", "labels", "method"})
        records, controls = found(settings), found(control_of(settings))
        for seed in records or [0]:
            measured = _measured(records[seed], controls.get(seed)) if records else {}
            lines.setdefault(
                (key(settings.replace(seed=0)), seed), line | {"seed": seed, "settings": settings} | measured
            )
    columns = [*ROW, "dataset", "labels", "method", "seed", *MEASURED, "device", "settings", "record"]
    return pd.DataFrame(lines.values(), columns=columns).astype(dict.fromkeys(MEASURED, float))


def _data(settings: Settings) -> str:
    dataset = DATASETS.get(settings.dataset)  # a record can outlive its data set
    side = settings.image_size or (dataset.side if dataset and dataset.digest and not settings.features else 0)
    name = dataset.title if dataset else settings.dataset
    return f"{name}{f' at {side} pixels' if side else ''}, {settings.labels:,} labels"


def _network(settings: Settings) -> str:
    if settings.features:
        return f"pretrained {settings.features}, frozen"
    name = NETWORKS.get(settings.backbone, settings.backbone)
    return f"pretrained {name}" if settings.pretrained else name


def _measured(record: Record, control: Record | None) -> dict[str, Any]:
    return record.model_dump(include=set(MEASURED)) | {
        "control_error": control and control.test_error,
        "seconds": None if record.shared_device else training_seconds(record),
        "device": record.environment.hardware,
        "record": record,
    }


def shipped(
    rows: Callable[[Parameters], Rows],
    budgets: Sequence[str] = EVIDENCE,
    at_least: int = 1,
    cpu_settings: str = "",
    **parameters: Any,
) -> pd.DataFrame:
    """The runs that come with the checkout, at each budget and data set where `at_least` so many rows have one.

    A row that has none anywhere is listed once, as not run. The remarks say what else a budget lacks.
    `cpu_settings` are the SETTINGS of that budget's runs.
    """
    asked = [Parameters(budget=name, settings=cpu_settings if name == "cpu" else "", **parameters) for name in budgets]
    runs = of([row for each in asked for row in rows(each)], stored.shipped())
    measured_rows = runs.where(runs.test_error.notna()).drop_duplicates(ROW).test_error.notna()
    counts = measured_rows.reindex(runs.index, fill_value=False).groupby([runs.budget, runs.dataset]).transform("sum")
    runs = runs[counts >= at_least] if (counts >= at_least).any() else runs[runs.budget == budgets[0]]
    nowhere = runs.groupby(["data", "row"]).test_error.transform("count") == 0
    kept = runs.test_error.notna() | (nowhere & ~runs.duplicated(["data", "row"], keep="last"))
    kept = kept if runs.test_error.notna().any() else nowhere
    remarks = list(_not_run(runs[~kept], several=runs.data.nunique() > 1))
    if budgets == EVIDENCE:
        remarks.append("A budget or data set that is not listed has not been run.")
    if cpu_settings:
        remarks.append(f"Changed from the recipe at cpu: {cpu_settings}.")
    runs = runs[kept].reset_index(drop=True)
    runs.attrs["remarks"] = remarks
    return runs


def _not_run(absent: pd.DataFrame, several: bool) -> Iterator[str]:
    for (data, budget), part in absent.groupby(["data", "budget"], sort=False):
        names = listed([f'"{name}"' for name in part.row]) if len(part) <= 3 else f"the other {len(part)} rows"
        yield f"Not run at {budget}{f' on {data}' if several else ''}: {names}."


def own(rows: Rows, queue: Queue) -> pd.DataFrame:
    """The user's runs of these rows. This also lists every run of her results folder in its results.csv."""
    asked, mine = queue.asked, Results.read(queue.asked.out)
    write_atomically(asked.out / "results.csv", as_csv(every_run(mine)))
    runs = of(rows, queue.results(), asked.seed_count, asked)
    runs.attrs["remarks"] = remarks = [asked.budget_notice]
    if asked.settings:
        remarks.append(f"Changed from each method's recipe: {spell(asked.settings)}.")
    if asked.tuned:
        won = {run.row: changes_from_recipe(run.settings).items() - asked.settings.items() for run in runs.itertuples()}
        changed = "; ".join(f"{row}: {spell(dict(sorted(changes))) or 'as it is'}" for row, changes in won.items())
        remarks.append(f"Tuned on validation data. {changed}.")
    if asked.shipped:
        reused = sum(1 for run in queue.runs if stored.shipped().find(run) and not mine.find(run))
        remarks.append(f"Shipped records were reused on request, for {reused} of the {len(queue.runs)} runs.")
    return runs


def every_run(records: Iterable[Record]) -> pd.DataFrame:
    """The content of results.csv."""
    named = ["dataset", "labels", "backbone", "method", "budget", "feature_filter", "pseudo_label_filter", "seed"]
    measured = ["test_error", "validation_error", "images_trained", "seconds", "shared_device"]
    lines = [
        [
            *(getattr(record.settings, name) for name in named),
            spell(changes_from_recipe(record.settings)),
            *(getattr(record, name) for name in measured),
            *(record.environment.device, record.environment.commit, record.id),
        ]
        for record in records
    ]
    table = pd.DataFrame(lines, columns=[*named, "changes", *measured, "device", "commit", "id"])
    return table.sort_values(["budget", "dataset", "backbone", "labels", "method", "changes", "seed"])


def against(runs: pd.DataFrame, row: str, error: str = "test_error") -> pd.Series:
    """Each run's error less that of `row` with the same seed, data set and budget."""
    same = [runs[name] for name in ("dataset", "budget", "seed")]
    return runs[error] - runs[error].where(runs.row == row).groupby(same).transform("first")


def shared_seeds(runs: pd.DataFrame) -> pd.Series:
    """True where a line's seed is among those that the most rows of its budget have run, so that means compare."""
    rows = runs.row.where(runs.test_error.notna()).groupby([runs.budget, runs.seed]).transform("nunique")
    return rows == rows.groupby(runs.budget).transform("max")


def stages(runs: pd.DataFrame) -> pd.DataFrame:
    """A line for each filter in each round: how many pool images are left after it, and how many of them are right."""

    def lines(record: Record) -> Iterator[list[Any]]:
        for past in record.rounds:
            for stage in past.stages:
                counts = [sum(stage.kept), sum(stage.correct), stage.precision, stage.kept]
                yield [past.number, stage.name, stage is past.stages[-1], *counts, past.thresholds]

    columns = ["round", "after", "admitted", "kept", "right", "precision", "by_class", "thresholds"]
    return _expanded(runs, lines, columns).astype({"admitted": bool, "precision": float})


def curves(runs: pd.DataFrame) -> pd.DataFrame:
    """A line for each point of each run's curve. `elapsed` is in seconds, compiling apart."""

    def lines(record: Record) -> Iterator[list[Any]]:
        compiling = record.seconds - training_seconds(record)
        return ([at.round, at.images, at.seconds - compiling, at.loss, at.validation_error] for at in record.curve)

    return _expanded(runs, lines, ["round", "images", "elapsed", "loss", "validation_error"])


def _expanded(runs: pd.DataFrame, lines: Callable[[Record], Iterator[list[Any]]], columns: list[str]) -> pd.DataFrame:
    inner = [[index, *line] for index, record in runs.record.dropna().items() for line in lines(record)]
    outer = runs.drop(columns=columns, errors="ignore")
    return pd.DataFrame(inner, columns=["run", *columns]).astype({"run": int}).join(outer, on="run")
