"""paper_results/README.md, the reproduction report, and the headline of the project's README."""

from collections import Counter
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path

from reliamatch.data.benchmarks import DATASETS
from reliamatch.experiments import claims, figures, published
from reliamatch.experiments.claims import Finding
from reliamatch.experiments.formats import Picture, markdown, markdown_table
from reliamatch.experiments.remaining import remaining
from reliamatch.experiments.results import Results
from reliamatch.experiments.sheet import Line, Sheet
from reliamatch.experiments.tables import NOT_RUN, change, cost_cells, count, seeds, spread
from reliamatch.experiments.targets import TARGETS

Sheets = Mapping[str, Mapping[str, Sheet]]  # by budget, then by name
Claim = dict[str, Finding]  # by budget
EVIDENCE = ("paper", "short", "cpu")  # digits says nothing about the paper's data sets
SECTIONS = ("table1", "table2", "table3", "figure5", "curves", "cifar100")
ILLUSTRATED = ("table3", "figure5", "curves")
HEADLINE = "headline"
HEADLINE_CAPTION = (
    "Only the paper budget tests the paper's value. Smaller budgets are evidence about direction, and the cpu "
    "budget also has a smaller network."
)


def report(sheets: Sheets, results: Results, files: Collection[str], benchmarks: Path) -> str:
    """`files` are the tables, figures and executed notebooks, relative to the report."""
    sections = {name: _claims(sheets, name) for name in SECTIONS}
    every = [claim for section in sections.values() for claim in section]
    verdicts = Counter(claim["paper"].verdict for claim in every)
    tally = ", ".join(
        f"{verdicts[name]} {name}" for name in (claims.REPRODUCED, claims.NOT_REPRODUCED, claims.UNTESTED)
    )
    parts = [
        "# Reproduction report",
        f"**Of {len(every)} claims: {tally}.** {claims.RULE}",
        claims.DIRECTION_RULE,
        "\n".join(_directions(budget, every) for budget in EVIDENCE[1:]),
        "`make tables` writes this page and every table and figure beside it, from the run records in "
        "`*/records/`. [results.csv](results.csv) has a row for each run.",
        "## Headline",
        headline(sheets, ""),
        "## The claims",
        "Each measured cell gives the mean over seeds and its 95% interval, in points of test error. A comparison is "
        "the first method's error less the second's, paired by seed, so below zero favours the first. "
        f'[What is left](#what-is-left) explains "{NOT_RUN}".',
    ]
    for name in SECTIONS:
        parts.append(f"### {TARGETS[name].title}")
        parts.append(markdown_table([_cells(claim) for claim in sections[name]]) if sections[name] else claims.NO_CLAIM)
        fullest = max(EVIDENCE, key=lambda budget: len(sheets[budget][name].measured))
        if name in ILLUSTRATED and (picture := f"{fullest}/{name}.png") in files:
            parts.append(f"![{TARGETS[name].title}, at the {fullest} budget]({picture})")
    parts += ["## Tables, figures and notebooks", _index(sheets, files), "## What is left"]
    parts += _what_is_left(results, benchmarks)
    return "\n\n".join(parts) + "\n"


def headline(sheets: Sheets, folder: str) -> str:
    """In Markdown. `folder` leads from the page that shows it to the results."""
    lines = [line for line in _headline_lines(sheets) if line.settings.method != "supervised"]
    if not lines:
        return "No run on CIFAR-10 has been published yet."
    cells = []
    for line in lines:
        cost = cost_cells(line)
        cells.append(
            {
                "Method": line.label,
                "Budget": f"{line.settings.budget}: {line.backbone}, {count(line.settings.images)} images",
                "Paper": spread(*line.paper) if line.paper else "not in it",
                "Ours": spread(line.errors.mean, line.errors.deviation),
                "Control": cost["Control"],
                "Seeds": str(len(line.records)),
                "Time": cost["Time"],
                "Device": cost["Device"],
            }
        )
    caption = (
        f"Test error in percent on {lines[0].data}, from scratch: mean ± standard deviation over seeds. The control "
        f"trains on the labeled images only, with the row's augmentation and budget. {HEADLINE_CAPTION}"
    )
    picture = f"![Test error against images trained]({folder}{HEADLINE}.png)"
    return "\n\n".join([markdown(caption), markdown_table(cells), picture])


def headline_figure(sheets: Sheets) -> Picture | None:
    lines = _headline_lines(sheets)
    return figures.across_budgets(HEADLINE, lines, f"{HEADLINE_CAPTION} {published.POINTS_NOTE}") if lines else None


def _headline_lines(sheets: Sheets) -> list[Line]:
    return [line for budget in EVIDENCE for line in sheets[budget]["compute"].measured]


def _claims(sheets: Sheets, target: str) -> list[Claim]:
    found: dict[str, Claim] = {}
    for budget in EVIDENCE:
        for read in claims.CLAIMS.get(target, ()):
            for finding in read(sheets[budget][target]):
                # Where one small network stands in for both of the paper's, these would be WRN-28-2's runs again.
                if not (read is claims.published_errors and budget == "cpu" and "CNN-13" in finding.claim):
                    found.setdefault(finding.claim, {})[budget] = finding
    return list(found.values())


def _directions(budget: str, every: list[Claim]) -> str:
    found = Counter(claim[budget].direction for claim in every if budget in claim and claim[budget].direction)
    counts = ", ".join(f"{direction} ({number})" for direction, number in sorted(found.items()))
    return f"- Comparisons at the `{budget}` budget: {counts or NOT_RUN}."


def _cells(claim: Claim) -> dict[str, str]:
    def measured(finding: Finding | None) -> str:
        if finding is None:
            return "has no CNN-13"
        if not finding.sample.values:
            return NOT_RUN
        ours = change(finding.sample) if finding.comparison else change(finding.sample).replace("+", "")
        evidence = ", ".join(filter(None, [ours, finding.detail, seeds(finding.sample)]))
        return f"{finding.direction}: {evidence}" if finding.direction else evidence

    full = claim["paper"]
    named = {"Claim": full.claim, "Paper": full.paper, "Verdict": full.verdict}
    return named | {f"Ours at {budget}": measured(claim.get(budget)) for budget in EVIDENCE}


def _index(sheets: Sheets, files: Collection[str]) -> str:
    """Not through `markdown_table`, whose cells are plain text."""

    def links(budget: str, name: str) -> str:
        stems = {"table": f"{name}.md", "figure": f"{name}.png", "funnel": f"{name}-funnel.png"}
        stems |= {"removals": f"{name}-funnel.md", "classes": f"{name}-classes.png"}
        paths = {word: f"{budget}/{stem}" for word, stem in stems.items()}
        notebook = f"{budget}/??_{name.removesuffix('-reliamatch')}.ipynb"  # the ablation notebook's default method
        paths["notebook"] = next((file for file in files if fnmatch(file, notebook)), "")
        return ", ".join(f"[{word}]({path})" for word, path in paths.items() if path in files) or NOT_RUN

    titles = {
        name: sheet.target.title + name.removeprefix(sheet.target.name).replace("-", " of ", 1)
        for named in sheets.values()
        for name, sheet in named.items()
    }
    rows = [["Result", *(f"At {budget}" for budget in sheets)], ["---"] * (len(sheets) + 1)]
    rows += [[markdown(title), *(links(budget, name) for budget in sheets)] for name, title in titles.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _what_is_left(results: Results, benchmarks: Path) -> list[str]:
    had = {record.settings.dataset for record in results}
    absent = " and ".join(dataset.title for name, dataset in DATASETS.items() if name not in {*had, "digits"})
    return [
        f'A cell says "{NOT_RUN}" until a record with the current settings is published. The short and paper budgets '
        "need a GPU." + f" No run has had the data of {absent}." * bool(absent),
        "These runs are missing, with five seeds and all of the paper's data sets. Their cost is estimated from the "
        "timed runs of the same network or, failing those, from its steps in [benchmarks.csv](benchmarks.csv).",
        markdown_table(remaining(results, EVIDENCE, benchmarks)),
        "One command trains them, a seed at a time and the other methods last. It can be stopped and run again, and "
        "with `--list` it only names each run and its cost on your device.",
        "    reliamatch queue report --budget short --shipped    # or --budget paper\n"
        "    make publish                                        # adds your records, and redraws this page",
    ]
