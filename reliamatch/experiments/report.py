"""paper_results/README.md, the reproduction report, and the headline of the project's README."""

from collections import Counter
from collections.abc import Mapping

from reliamatch.experiments import claims, figures, published
from reliamatch.experiments.claims import Finding
from reliamatch.experiments.formats import Picture, markdown, markdown_table
from reliamatch.experiments.sheet import Line, Sheet
from reliamatch.experiments.tables import NONE, NOT_RUN, change, cost_cells, spread
from reliamatch.experiments.targets import TARGETS

Sheets = Mapping[str, Mapping[str, Sheet]]  # by budget, then by name
EVIDENCE = ("paper", "short", "cpu")  # digits says nothing about the paper's data sets
HEADLINE = "headline"
HEADLINE_CAPTION = (
    "Only the paper budget tests the paper's value. Smaller budgets are evidence about direction, and the cpu "
    "budget also has a smaller network."
)


def report(sheets: Sheets, files: list[str]) -> str:
    """`files` are the generated tables and figures, relative to the report."""
    sections = {name: _findings(sheets, name) for name in claims.CLAIMS}
    verdicts = Counter(found[0].verdict for section in sections.values() for found in section.values())
    tally = ", ".join(
        f"{verdicts[name]} {name}" for name in (claims.REPRODUCED, claims.NOT_REPRODUCED, claims.UNTESTED)
    )
    parts = [
        "# Reproduction report",
        "`make tables` writes this page and every table and figure beside it, from the run records in "
        "`*/records/`. [results.csv](results.csv) has a row for each run.",
        f"**Of {verdicts.total()} claims: {tally}.**",
        claims.RULE,
        "## Headline",
        headline(sheets, ""),
    ]
    for name, section in sections.items():
        cells = [cell for found in section.values() for cell in _cells(found)]
        parts += [f"## {TARGETS[name].title}", markdown_table(cells)]
    parts += [
        "## Tables and figures",
        _index(sheets, files),
        "## What is left",
        'A cell that says "not run" has no current record: nobody has published that run with today\'s settings. '
        "With a GPU, the first command lists what is missing and its cost, and the others train and publish it.",
        "    reliamatch queue --budget paper --methods all --shipped --list\n"
        "    make reproduce METHODS=all SHIPPED=true\n"
        "    make publish",
    ]
    return "\n\n".join(parts) + "\n"


def headline(sheets: Sheets, folder: str) -> str:
    """In Markdown. `folder` leads from the page that shows it to the results."""
    lines = _headline_lines(sheets)
    if not lines:
        return "No run on CIFAR-10 has been published yet."
    cells = [
        {
            "Method": line.label,
            "Budget": line.settings.budget,
            "Network": line.backbone,
            "Paper": spread(*line.paper) if line.paper else NONE,
            "Ours": spread(line.errors.mean, line.errors.deviation),
            "Seeds": str(len(line.records)),
        }
        | cost_cells(line)
        for line in lines
    ]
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


def _findings(sheets: Sheets, target: str) -> dict[str, list[Finding]]:
    """Each claim's findings, the paper budget's first."""
    by_claim: dict[str, list[Finding]] = {}
    for budget in EVIDENCE:
        for read in claims.CLAIMS[target]:
            for finding in read(sheets[budget][target]):
                # Where one small network stands in for both of the paper's, these would be Table 1's runs again.
                repeated = read is claims.published_errors and target == "table2" and budget == "cpu"
                if not repeated:
                    by_claim.setdefault(finding.claim, []).append(finding)
    return by_claim


def _cells(findings: list[Finding]) -> list[dict[str, str]]:
    """A row for each budget that has evidence."""
    first = findings[0]
    cells: list[dict[str, str]] = []
    for finding in [finding for finding in findings if finding.sample.values] or [first]:
        ours = change(finding.sample) if finding.comparison else change(finding.sample).replace("+", "")
        measured = bool(finding.sample.values)
        named = {"Claim": first.claim, "Paper": first.paper, "Verdict": first.verdict}
        cells.append(
            (dict.fromkeys(named, "") if cells else named)
            | {
                "Ours (95% interval)": " ".join(filter(None, [ours, finding.detail])) if measured else NOT_RUN,
                "Budget": f"{finding.line.settings.budget}, {finding.line.backbone}" if measured else NONE,
                "Seeds": str(len(finding.sample.values)),
                "Direction": finding.direction or NONE,
            }
        )
    return cells


def _index(sheets: Sheets, files: list[str]) -> str:
    items = []
    for budget in sheets:
        shown = [file for file in files if file.startswith(f"{budget}/") and file.endswith((".md", ".png"))]
        links = ", ".join(f"[{markdown(file.partition('/')[2])}]({file})" for file in shown)
        items.append(f"- `{budget}`: {links or NOT_RUN}")
    return "\n".join(items)
