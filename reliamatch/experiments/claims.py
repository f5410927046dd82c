"""The rule that turns measurements into a verdict on a claim of the paper. The notebooks state the claims."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import pandas as pd

from reliamatch.config import Settings
from reliamatch.data.catalog import DATASETS
from reliamatch.experiments.frames import EVIDENCE, against
from reliamatch.experiments.table import NOT_RUN, Table, change, interval, seed_count, spread

TOLERANCE = 0.5  # points above a published error that still reproduce it
FEWEST_SEEDS, PAPER_SEEDS = 3, 5
REPRODUCED, NOT_REPRODUCED, UNTESTED = "reproduced", "not reproduced", "not yet tested"
# The budgets that can confirm each kind of claim, and those that can refute it.
SETTLED_BY = {
    "error": (("paper", "short"), ("paper",)),
    "comparison": (("paper", "short"), ("paper", "short")),
    "mechanism": (EVIDENCE, EVIDENCE),
}
RULE = (
    f"A verdict needs {FEWEST_SEEDS} seeds, and names its budget. A claim is reproduced if the 95% interval over seeds "
    "lies wholly on its side. It is not reproduced if the interval lies on the other side, or is still undecided after "
    f"{PAPER_SEEDS} seeds. The paper states no training length, so a comparison can be settled at short as well as at "
    f"paper. A published error is reproduced if either budget comes within {TOLERANCE:g} points of it, and only paper "
    "can refute it. A claim about how the filters work can be settled at any budget. For the others, cpu has another "
    "network and only shows a direction: it agrees, disagrees or is unclear. One or two seeds only lean."
)
SIGNS = "A signed value is a difference, paired by seed, with its 95% interval. Below zero favours the claim."
Published = Mapping[str, Mapping[str, str]]  # errors as the paper prints them, by method and data set


def judge(
    claim: str,
    paper: str,
    runs: pd.DataFrame,
    values: pd.Series,
    bound: float = 0.0,
    kind: Literal["error", "comparison", "mechanism"] = "comparison",
    complete: Sequence[str] = EVIDENCE,
) -> dict[str, str]:
    """A claim holds if `values`, one for each of `runs`, are below `bound`.

    It can be confirmed only at the `complete` budgets, where all that it covers was run.
    """
    confirming, refuting = SETTLED_BY[kind]
    line = {"Claim": claim, "Paper": paper, "Verdict": UNTESTED}
    for budget in reversed(EVIDENCE):  # the largest budget has the last word
        sample = values.reindex(runs.index[runs.budget == budget]).dropna()
        if sample.empty:
            continue
        word = "leans for" if sample.mean() < bound else "leans against"
        if len(sample) >= FEWEST_SEEDS:
            low, high = interval(sample)
            word = "agrees" if high < bound else "disagrees" if low >= bound else "unclear"
        if word == "agrees" and budget in confirming and budget in complete:
            line["Verdict"] = f"{REPRODUCED} at {budget}"
        elif budget in refuting and (word == "disagrees" or (word == "unclear" and len(sample) >= PAPER_SEEDS)):
            line["Verdict"] = f"{NOT_REPRODUCED} at {budget}"
        measured = f"{spread(sample) if bound else change(sample)}, {seed_count(len(sample))}"
        line[f"At {budget}"] = measured if kind == "error" else f"{word}: {measured}"
    return line


def verdicts(claims: Sequence[dict[str, str]], title: str = "What that means for the paper's claims") -> Table:
    cells = pd.DataFrame(claims)
    measured = [name for budget in EVIDENCE if (name := f"At {budget}") in cells]
    return Table(title, cells[["Claim", "Paper", "Verdict", *measured]].fillna(NOT_RUN), notes=[SIGNS])


def quoted(runs: pd.DataFrame, published: Published, by: str = "method") -> pd.Series:
    """The paper's value for each run. It belongs to the paper's data and label count, trained from scratch."""
    values = [
        published.get(name, {}).get(dataset, "-") if usual else "-"
        for name, dataset, usual in zip(runs[by], runs.dataset, runs.settings.map(_is_the_papers_task), strict=True)
    ]
    return pd.Series(values, runs.index)


def error_claims(runs: pd.DataFrame, published: Published, network: str) -> Iterator[dict[str, str]]:
    """On each data set, ReliaMatch reaches its published error and beats its control."""
    for dataset, text in published["reliamatch"].items():
        ours = runs[(runs.method == "reliamatch") & (runs.dataset == dataset)]
        where, bound = f"{DATASETS[dataset].title} with {network}", _mean(text) + TOLERANCE
        yield judge(f"ReliaMatch reaches its published error on {where}", text, ours, ours.test_error, bound, "error")
        yield judge(f"It beats labels alone on {where}", "implied", ours, ours.test_error - ours.control_error)


def ranking_claims(runs: pd.DataFrame, published: Published, network: str) -> Iterator[dict[str, str]]:
    """On each data set, ReliaMatch beats the best, in our runs, of the methods that the paper ranks below it."""
    for dataset, text in published["reliamatch"].items():
        errors = {method: _mean(cells[dataset]) for method, cells in published.items() if dataset in cells}
        if below := {method: error for method, error in errors.items() if error > _mean(text)}:
            part = runs[runs.dataset == dataset].assign(lead=-against(runs, "ReliaMatch")).dropna(subset="lead")
            rivals = part[part.method.isin(below)]
            mean_lead = rivals.groupby(["budget", "method"]).lead.transform("mean")
            best = rivals[mean_lead == mean_lead.groupby(rivals.budget).transform("max")]
            complete = [budget for budget, methods in rivals.groupby("budget").method if set(methods) == set(below)]
            claim = f"It beats the methods ranked below it on {DATASETS[dataset].title} with {network}"
            line = judge(claim, f"{_mean(text) - min(below.values()):+.2f}", best, best.lead, complete=complete)
            yield line | {
                f"At {b}": f"{line[f'At {b}']}, against {row}" for b, row in best.groupby("budget").row.first().items()
            }


def _is_the_papers_task(settings: Settings) -> bool:
    other = settings.pretrained or settings.features or settings.image_size or settings.pool_unknown
    return not (other or settings.data_digest) and settings.labels == DATASETS[settings.dataset].labels


def _mean(text: str) -> float:
    return float(text.split()[0])
