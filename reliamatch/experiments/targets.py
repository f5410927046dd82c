"""Each table and figure of the paper as a list of rows, and so as a list of runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from reliamatch.config import Settings
from reliamatch.controls import control
from reliamatch.data.benchmarks import DATASETS
from reliamatch.errors import ReliaMatchError, check_name
from reliamatch.experiments import WHOLE_PAPER, published
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.results import difference, key, spell
from reliamatch.recipes import BUDGETS, method_class, methods, recipe, with_own_code

PAIR = ("reliamatch", "supervised")
NOT_IN_THE_PAPER = ("reliamatch-plus", "fixmatch", "supervised", "all-labels")
FIRST_IN_LINE = {*PAIR, "reliamatch-plus"}
CONFIDENCE_CONTROL = "As many, by confidence alone"


@dataclass(frozen=True)
class Row:
    label: str
    settings: Settings  # at seed 0
    paper: published.Quoted | None = None
    paper_backbone: str = ""


@dataclass(frozen=True)
class Target:
    name: str
    title: str
    datasets: tuple[str, ...] = ("cifar10", "svhn")
    backbones: tuple[str, ...] = ("wrn28_2",)  # the paper's. A budget with a backbone of its own replaces them
    methods: tuple[str, ...] = PAIR  # trained unless others are asked for
    quotes: bool = False  # whether it has a column of the paper's values
    lists_all: bool = False  # whether it also lists the methods that were not asked for
    paired: bool = False  # whether each row is compared, seed by seed, with its data set's first row

    def every_method(self) -> tuple[str, ...]:
        """The paper's rows in its order, then ours."""
        listed = [*published.PAPER[self.backbones[0]], *NOT_IN_THE_PAPER]
        return tuple(method for method in listed if method in methods())

    def rows(self, asked: Parameters) -> list[Row]:
        """What `asked` trains, but for seeds and controls."""
        rows: dict[str, Row] = {}
        for dataset, backbone in product(self.datasets_for(asked), self.backbones):
            for row in self._rows(_Cell(asked, dataset, backbone)):
                rows.setdefault(key(row.settings), row)
        return list(rows.values())

    def datasets_for(self, asked: Parameters) -> tuple[str, ...]:
        own = BUDGETS[asked.chosen_budget].get("dataset")
        return asked.datasets or ((own,) if own else self.datasets)

    def methods_for(self, asked: Parameters) -> list[str]:
        named = asked.methods or self.methods
        return [method for name in named for method in (self.every_method() if name == "all" else [name])]

    def _rows(self, cell: "_Cell") -> Iterator[Row]:
        return (cell.row(method) for method in self.methods_for(cell.asked))


class LabelCounts(Target):
    def _rows(self, cell: "_Cell") -> Iterator[Row]:
        counts = (20, 30, 60, 120) if cell.dataset == "digits" else (500, 1000, 2000, 4000)
        for labels, method in product(counts, self.methods_for(cell.asked)):
            yield cell.row(method, labels=labels)


class Modules(Target):
    def _rows(self, cell: "_Cell") -> Iterator[Row]:
        yield cell.row("reliamatch")
        for label, switches, _ in published.TABLE_3:
            yield cell.row("reliamatch", label, **switches)
        yield cell.row("supervised")


class Ablation(Target):
    def _rows(self, cell: "_Cell") -> Iterator[Row]:
        asked, full = cell.asked, cell.row(cell.asked.method)
        yield full
        for changes in asked.changes or [{}]:
            yield variant(with_own_code(cell.settings(asked.method, **changes), asked.filters), full.settings)
        if asked.confidence_control and full.settings.rounds > 1:
            yield variant(full.settings.replace(count_matched=True), full.settings)
        yield Row(method_class("supervised").title, control(full.settings))


def variant(settings: Settings, full: Settings) -> Row:
    """An ablation is named after what it really changes, so the full method cannot appear under its name."""
    changes = difference(settings, full)
    return Row(CONFIDENCE_CONTROL if changes == {"count_matched": True} else spell(changes), settings)


@dataclass(frozen=True)
class _Cell:
    """One data set and one of the paper's backbones."""

    asked: Parameters
    dataset: str
    backbone: str

    def settings(self, method: str, **changes: Any) -> Settings:
        budget, common = self.asked.chosen_budget, dict(self.asked.settings)
        if "rounds" in common and recipe(method, budget, self.dataset).rounds == 1:
            del common["rounds"]  # more rounds would add pseudo-labels to a method that has none, under its name
        changes = {"backbone": BUDGETS[budget].get("backbone", self.backbone)} | common | changes
        options = {name.partition(".")[2]: changes.pop(name) for name in list(changes) if name.startswith("options.")}
        return with_own_code(recipe(method, budget, self.dataset, options=options, **changes))

    def row(self, method: str, label: str = "", **changes: Any) -> Row:
        """The labels-only row is ReliaMatch's control. A published value belongs to the paper's label count."""
        supervised = method == "supervised"
        settings = control(self.settings("reliamatch", **changes)) if supervised else self.settings(method, **changes)
        quoted = None
        if settings.labels == DATASETS[self.dataset].labels:
            quoted = published.in_paper(self.backbone, label or method, self.dataset)
        return Row(label or method_class(method).title, settings, quoted, self.backbone)


TARGETS = {
    target.name: target
    for target in [
        Target("table1", "Table 1: comparison of methods", quotes=True, lists_all=True),
        Modules("table3", "Table 3: the worth of each filtering module", ("cifar10",), quotes=True, paired=True),
        Target(
            "table2", "Table 2: comparison with a second network", backbones=("cnn13",), quotes=True, lists_all=True
        ),
        Target("curves", "Figures 6 and 7: training across restarts", backbones=("cnn13",)),
        Target("cifar100", "CIFAR-100", ("cifar100",), ("wrn28_2", "cnn13"), quotes=True),
        LabelCounts("figure5", "Figure 5: test error against the number of labels"),
        Target("compute", "Error against compute", ("cifar10",), methods=("reliamatch", *NOT_IN_THE_PAPER[:3])),
        Ablation("ablation", "Ablation", ("cifar10",), paired=True),
    ]
}


# All that the reproduction report draws on, in order of priority: a title, a target, and its methods if not its own.
REPORT = [
    ("Table 1: ReliaMatch and its control", "table1", ""),
    ("ReliaMatch-plus and its control", "compute", "reliamatch-plus"),
    ("Table 3", "table3", ""),
    ("Table 2, and Figures 6 and 7", "table2", ""),
    ("CIFAR-100", "cifar100", ""),
    ("Figure 5", "figure5", ""),
    ("Table 1: the other methods", "table1", "all"),
    ("Table 2: the other methods", "table2", "all"),
]


def target(name: str) -> Target:
    return TARGETS[check_name("target", name, TARGETS)]


def runs(names: Sequence[str], asked: Parameters) -> list[Settings]:
    """Every run of these targets, controls included, in order of priority.

    Seed by seed, so that an interrupted queue leaves whole tables. Within a seed, the targets in the order given.
    Baselines, and controls that only they need, come after all else.
    """
    rows = [row for name in names or WHOLE_PAPER for row in _rows_of(name, asked)]
    ordered: dict[str, Settings] = {}
    for ours, seed, row in product((True, False), range(asked.seeds), rows):
        if (row.settings.method in FIRST_IN_LINE) == ours:
            settings = row.settings.replace(seed=seed)
            for needed in (settings,) if settings.method == "supervised" else (settings, control(settings)):
                ordered.setdefault(key(needed), needed)
    return list(ordered.values())


def _rows_of(name: str, asked: Parameters) -> list[Row]:
    if check_name("target", name, [*TARGETS, "report"]) != "report":
        return target(name).rows(asked)
    if asked.methods:
        raise ReliaMatchError("The report has its own methods. To choose others, name its tables as the targets.")
    return [row for _, part, own in REPORT for row in target(part).rows(asked.replace(methods=own))]
