"""The paper's claims, each as a quantity and a bound, and the rule that turns measurements into a verdict."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from reliamatch.experiments.sheet import Line, Sample, Sheet, paired
from reliamatch.experiments.tables import signed, spread

TOLERANCE = 0.5  # points above a published error that still reproduce it
SIGNIFICANT_RISE = 2.0  # points, for the paper's "does not significantly degrade"
FEWEST_SEEDS, PAPER_SEEDS = 3, 5
REPRODUCED, NOT_REPRODUCED, UNTESTED = "reproduced", "not reproduced", "not yet tested"

RULE = (
    f"A verdict needs {FEWEST_SEEDS} seeds or more at the paper budget. A claim is reproduced if the 95% interval over "
    "seeds lies wholly on its side, and not reproduced if the interval lies wholly on the other side, or is still "
    f"undecided after {PAPER_SEEDS} seeds. A published error counts as reached up to {TOLERANCE:g} points above it."
)
DIRECTION_RULE = (
    "A run at the short or cpu budget is evidence about direction only, and leaves its claim not yet tested. It agrees "
    "or disagrees with a comparison if the interval lies wholly on one side, and is otherwise unclear. One seed has no "
    "interval, and only leans for or against."
)
NO_CLAIM = "The paper shows these curves and gives no values, so they get no verdict."


@dataclass(frozen=True)
class Finding:
    """One claim at one budget. It holds if the sample is below `bound`."""

    claim: str
    paper: str
    line: Line
    sample: Sample
    bound: float = 0.0
    comparison: bool = True  # otherwise it is an error, which a smaller budget says nothing about
    detail: str = ""
    complete: bool = True  # whether all that the claim covers was run

    @property
    def holds(self) -> bool | None:
        if self.sample.interval is None or self.sample.interval[0] <= self.bound <= self.sample.interval[1]:
            return None
        return self.sample.interval[1] < self.bound

    @property
    def verdict(self) -> str:
        if self.line.settings.budget != "paper" or len(self.sample.values) < FEWEST_SEEDS:
            return UNTESTED
        if self.holds:
            return REPRODUCED if self.complete else UNTESTED
        return NOT_REPRODUCED if self.holds is False or len(self.sample.values) >= PAPER_SEEDS else UNTESTED

    @property
    def direction(self) -> str:
        mean = self.sample.mean
        if mean is None or not self.comparison:
            return ""
        if set(self.sample.values) == {self.bound}:
            return "no difference"
        if len(self.sample.values) == 1:
            return "leans for" if mean < self.bound else "leans against"
        return {True: "agrees", False: "disagrees", None: "unclear"}[self.holds]


def published_errors(sheet: Sheet) -> Iterator[Finding]:
    for line in sheet.lines:
        if line.settings.method == "reliamatch" and line.paper:
            where = f"{line.data}, {line.paper_backbone}"
            bound = line.paper.error + TOLERANCE
            yield Finding(f"Test error on {where}", spread(*line.paper), line, line.errors, bound, comparison=False)
            gain = paired(line.records, line.controls)
            yield Finding(f"It beats labels alone on {where}", "implied", line, gain)


def rankings(sheet: Sheet) -> Iterator[Finding]:
    """ReliaMatch against the best, in our runs, of the methods that the paper ranks below it."""
    for lines in sheet.by_dataset().values():
        quoted = {line.settings.method: (line, line.paper.error) for line in lines if line.paper}
        ours, error = quoted["reliamatch"]
        below = [(line, theirs) for line, theirs in quoted.values() if theirs > error]
        if not below:
            continue
        margins = [(paired(ours.records, line.records), line) for line, _ in below]
        margins = [(sample, line) for sample, line in margins if sample.values]
        sample, best = max(margins, key=lambda margin: margin[0].mean or 0, default=(Sample([]), ours))
        yield Finding(
            f"It beats the methods ranked below it on {ours.data}, {ours.paper_backbone}",
            f"{signed(error - min(theirs for _, theirs in below))} against the best",
            ours,
            sample,
            detail=f"against {best.label}, the best of {len(margins)}" if margins else "",
            complete=len(margins) == len(below),
        )


def modules(sheet: Sheet) -> Iterator[Finding]:
    full, *variants = (line for line in sheet.lines if line.paper)
    for line in variants:
        assert full.paper and line.paper
        claim = f"The full method beats the one {line.label.lower()}"
        yield Finding(claim, signed(full.paper.error - line.paper.error), line, paired(full.records, line.records))


def robustness(sheet: Sheet) -> Iterator[Finding]:
    for lines in sheet.by_dataset().values():
        fewest, *_, most = (line for line in lines if line.settings.method == "reliamatch")
        claim = f"Error on {fewest.data} is within {SIGNIFICANT_RISE:g} points of that with {most.settings.labels:,}"
        paper = "no significant rise; the bound is ours"
        yield Finding(claim, paper, fewest, paired(fewest.records, most.records), SIGNIFICANT_RISE)


# How a target's claims are read from its sheet.
CLAIMS: dict[str, list[Callable[[Sheet], Iterator[Finding]]]] = {
    "table1": [published_errors, rankings],
    "table2": [published_errors, rankings],
    "table3": [modules],
    "figure5": [robustness],
    "cifar100": [published_errors],
}
