"""A table's rows joined with their records: what every table, figure and verdict is drawn from."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from scipy.special import stdtrit

from reliamatch.config import Settings
from reliamatch.controls import control
from reliamatch.data.benchmarks import DATASETS
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.published import Quoted
from reliamatch.experiments.records import Record
from reliamatch.experiments.results import Results, spell
from reliamatch.experiments.targets import Row, Target

BACKBONE_TITLES = {"wrn28_2": "WRN-28-2", "cnn13": "CNN-13"}


class Sample(NamedTuple):
    """One value for each seed."""

    values: list[float]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval of the mean."""
        if self.mean is None or self.deviation is None:
            return None
        margin = float(stdtrit(len(self.values) - 1, 0.975)) * self.deviation / math.sqrt(len(self.values))
        return self.mean - margin, self.mean + margin


def errors(records: Iterable[Record]) -> Sample:
    return Sample([record.test_error for record in records if record.test_error is not None])


def paired(ours: Mapping[int, Record], theirs: Mapping[int, Record]) -> Sample:
    """Our error less theirs, on the seeds that both have."""
    seeds = [seed for seed in ours if seed in theirs]
    first, second = (errors(records[seed] for seed in seeds).values for records in (ours, theirs))
    return Sample([one - other for one, other in zip(first, second, strict=True)])


@dataclass(frozen=True)
class Line:
    label: str
    settings: Settings
    paper: Quoted | None
    paper_backbone: str
    records: dict[int, Record]  # by seed
    controls: dict[int, Record]  # on those seeds

    @property
    def errors(self) -> Sample:
        return errors(self.records.values())

    @property
    def data(self) -> str:
        return f"{DATASETS[self.settings.dataset].title}, {self.settings.labels:,} labels"

    @property
    def backbone(self) -> str:
        return BACKBONE_TITLES.get(self.settings.backbone, self.settings.backbone)


@dataclass(frozen=True)
class Sheet:
    name: str  # of its files
    target: Target
    lines: list[Line]
    caption: str

    @classmethod
    def of(cls, target: Target, asked: Parameters, results: Results, remark: str = "") -> Self:
        """The rows asked for. A comparison also gets every method that the paper quotes or that has been run."""
        rows = target.rows(asked)
        if target.lists_all:
            listed = target.rows(asked.replace(methods=["all", *target.methods_for(asked)]))
            rows = [row for row in listed if row in rows or row.paper or results.of(row.settings)]
        return cls.of_rows(target.name, target, rows, asked, results, remark)

    @classmethod
    def of_rows(
        cls, name: str, target: Target, rows: list[Row], asked: Parameters, results: Results, remark: str = ""
    ) -> Self:
        lines = []
        for row in rows:
            records = {seed: record for seed, record in results.of(row.settings).items() if seed < asked.seeds}
            controls = {} if row.settings.method == "supervised" else results.of(control(row.settings))
            controls = {seed: record for seed, record in controls.items() if seed in records}
            network = BACKBONE_TITLES.get(row.paper_backbone, "")
            lines.append(Line(row.label, row.settings, row.paper, network, records, controls))
        return cls(name, target, lines, " ".join(filter(None, [*_caption(target, lines, asked), remark])))

    @property
    def measured(self) -> list[Line]:
        return [line for line in self.lines if line.records]

    @property
    def data(self) -> str:
        """The data set and label count, if every row has the same."""
        return self.lines[0].data if len({line.data for line in self.lines}) == 1 else ""

    def by_dataset(self, lines: list[Line] | None = None) -> dict[str, list[Line]]:
        groups: dict[str, list[Line]] = {}
        for line in self.lines if lines is None else lines:
            groups.setdefault(line.settings.dataset, []).append(line)
        return groups

    def against_full(self, line: Line) -> Sample:
        """Paired differences from the first row of the same data set."""
        full = self.by_dataset()[line.settings.dataset][0]
        return Sample([]) if line is full else paired(line.records, full.records)


def _caption(target: Target, lines: list[Line], asked: Parameters) -> list[str]:
    budget = asked.chosen_budget
    ours = " and ".join(dict.fromkeys(line.backbone for line in lines))
    theirs = " and ".join(BACKBONE_TITLES[name] for name in target.backbones)
    network = ours if ours == theirs else f"{ours} in place of the paper's {theirs}"
    digits = any(line.settings.dataset == "digits" for line in lines)
    return [
        asked.budget_notice,
        f"Budget: {budget}. Network: {network}.",
        "Digits stands in for the paper's data sets." * digits,
        f"Changed from each method's recipe: {spell(asked.settings)}." * bool(asked.settings),
        "This is far less training than the paper's, so it is evidence about direction only." * (budget != "paper"),
    ]
