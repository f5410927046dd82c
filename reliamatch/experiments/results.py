"""Finished runs, found by their settings. Stale runs and tuning runs are never found."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Self

from reliamatch.config import Settings
from reliamatch.data.catalog import DATASETS
from reliamatch.experiments import REDRAW, SHIPPED
from reliamatch.experiments.records import Record, read_records
from reliamatch.recipes import methods, recipe


def key(settings: Settings) -> str:
    """A run's identity without its data, so that a queue is listed and a table drawn with no data at hand."""
    return settings.run_id("")


def difference(settings: Settings, base: Settings) -> dict[str, Any]:
    """The settings that differ from `base`. Each of a baseline's options counts by itself."""

    def flat(values: Settings) -> dict[str, Any]:
        options = {f"options.{name}": value for name, value in values.options.items()}
        return values.model_dump(exclude={"options"}) | options

    before = flat(base)
    return {name: value for name, value in flat(settings).items() if value != before.get(name)}


def changes_from_recipe(settings: Settings) -> dict[str, Any]:
    """How a run differs from today's recipe for its method, budget, data set, label count, backbone and seed."""
    if settings.method not in methods():  # a researcher's own, which this process has not seen
        return {}
    same = settings.model_dump(include={"labels", "backbone", "seed"})
    built_in = settings.dataset in DATASETS and not settings.data_digest
    same |= {"dataset": settings.dataset} if built_in else {"dataset": "own", "flip": False}
    changes = difference(settings, recipe(settings.method, settings.budget, **same))
    return {name: value for name, value in changes.items() if name not in ("custom_method", "dataset", "data_digest")}


def spell(changes: dict[str, Any]) -> str:
    """Changes as a user types them."""

    def word(value: Any) -> str:
        if isinstance(value, tuple):
            return "+".join(value)
        return (
            str(value).lower() if isinstance(value, bool) else f"{value:g}" if isinstance(value, float) else str(value)
        )

    return ", ".join(f"{name}={word(value)}" for name, value in changes.items())


class Results:
    """Of two records with the same settings, the first is kept. Those with no test error count only if `untested`."""

    def __init__(self, records: Iterable[Record], untested: bool = False) -> None:
        self._by_seed: dict[str, dict[int, Record]] = {}
        for record in records:
            if record.is_current and (untested or record.test_error is not None):
                self._by_seed.setdefault(_any_seed(record.settings), {}).setdefault(record.settings.seed, record)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(read_records(folder))

    def __iter__(self) -> Iterator[Record]:
        return (record for seeds in self._by_seed.values() for record in seeds.values())

    def of(self, settings: Settings) -> dict[int, Record]:
        """The runs of these settings, by seed."""
        return dict(sorted(self._by_seed.get(_any_seed(settings), {}).items()))

    def find(self, settings: Settings) -> Record | None:
        return self.of(settings).get(settings.seed)


def _any_seed(settings: Settings) -> str:
    return key(settings.model_copy(update={"seed": 0}))


@cache
def shipped() -> Results:
    """The records that come with a checkout. An installed copy has none."""
    return Results.read(Path(os.environ.get(REDRAW, SHIPPED)))
