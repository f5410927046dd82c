"""The shipped results: adding runs to them, and drawing every table and figure from their records."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from reliamatch.config import Settings
from reliamatch.engine.storage import write_atomically
from reliamatch.errors import ReliaMatchError, check_name
from reliamatch.experiments import figures, report, tables
from reliamatch.experiments.formats import Picture, Table, as_csv
from reliamatch.experiments.merge import NOT_TAKEN, merge_records
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.results import Results, key
from reliamatch.experiments.sheet import Sheet
from reliamatch.experiments.targets import TARGETS, variant
from reliamatch.recipes import BUDGETS, methods

EVERY_SEED = 2**32
START, END = "<!-- results:start -->", "<!-- results:end -->"
# What is drawn for each target, beside its table of errors.
DRAWINGS: dict[str, list[Callable[[Sheet], Table | Picture]]] = {
    "table1": [figures.errors_figure],
    "table2": [figures.errors_figure],
    "table3": [figures.errors_figure, figures.funnels],
    "cifar100": [figures.errors_figure, figures.admissions],
    "figure5": [figures.label_counts],
    "curves": [figures.curves],
    "compute": [figures.compute],
    "ablation": [figures.errors_figure, figures.funnels, tables.funnel, figures.admissions],
}


def publish(out: Path, folder: Path, budget: str | None = None, replace: bool = False) -> Counter[str]:
    """Copy a user's records and executed notebooks into the shipped results, and redraw."""
    _require(folder)
    if budget:
        check_name("budget", budget, BUDGETS)
    counts = merge_records(out, folder, replace, budget)
    if not counts[NOT_TAKEN]:  # or a notebook would show runs that were not published
        for notebook in sorted(out.glob(f"{budget or '*'}/*.ipynb")):
            write_atomically(folder / notebook.relative_to(out), notebook.read_bytes())
            counts["executed notebooks copied"] += 1
    counts["files redrawn"] = len(redraw(folder))
    return counts


def redraw(folder: Path) -> list[Path]:
    """Bring the tables, the figures, the report and the README's headline up to date. Returns what changed."""
    expected = _expected(folder)
    changed = _leftovers(folder, expected)
    for path in changed:
        path.unlink()
    for path, output in expected.items():
        content = output.content if isinstance(output, Picture) else output.encode()
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)
            changed.append(path)
    return changed


def out_of_date(folder: Path) -> list[Path]:
    """What disagrees with the records. A figure only has to exist, since its bytes depend on library versions."""
    expected = _expected(folder)
    return _leftovers(folder, expected) + [
        path
        for path, output in expected.items()
        if not path.exists() or (isinstance(output, str) and path.read_text(encoding="utf-8") != output)
    ]


def _expected(folder: Path) -> dict[Path, str | Picture]:
    _require(folder)
    results = Results.read(folder)
    sheets = {budget: {sheet.name: sheet for sheet in _sheets(budget, results)} for budget in BUDGETS}
    files: dict[str, str | Picture] = {}
    for budget, named in sheets.items():
        for sheet in (sheet for sheet in named.values() if sheet.measured):
            for draw in (tables.errors_table, *DRAWINGS[sheet.target.name]):
                output = draw(sheet)
                drawn = {f"{output.name}.png": output} if isinstance(output, Picture) else output.files()
                files |= {f"{budget}/{name}": content for name, content in drawn.items()}
    notebooks = [path.relative_to(folder).as_posix() for path in sorted(folder.glob("*/*.ipynb"))]
    files["README.md"] = report.report(sheets, results, [*files, *notebooks], folder / "benchmarks.csv")
    files["results.csv"] = as_csv(tables.every_run(results))
    if picture := report.headline_figure(sheets):
        files[f"{picture.name}.png"] = picture
    expected = {folder / name: content for name, content in files.items()}

    readme = folder.resolve().parent / "README.md"
    before, _, rest = (readme.read_text(encoding="utf-8") if readme.exists() else "").partition(START)
    if END in rest:
        headline = report.headline(sheets, f"{folder.resolve().name}/")
        expected[readme] = f"{before}{START}\n\n{headline}\n\n{rest[rest.index(END) :]}"
    return expected


def _sheets(budget: str, results: Results) -> Iterator[Sheet]:
    asked = Parameters(budget=budget, seeds=EVERY_SEED)
    for target in TARGETS.values():
        if target.name != "ablation" and (target.name, budget) != ("cifar100", "demo"):
            yield Sheet.of(target, asked, results)
    # Any other run that differs from its method's recipe is an ablation. Controls and Table 3 have their places.
    ablation, placed = TARGETS["ablation"], {key(row.settings) for row in TARGETS["table3"].rows(asked)}
    for method in sorted({record.settings.method for record in results} & methods().keys() - {"supervised"}):
        full, *_, supervised = ablation.rows(asked.replace(method=method))
        same_row = (record.settings.replace(seed=0) for record in results if _same_row(record.settings, full.settings))
        changed = {key(run): run for run in same_row if run != full.settings and key(run) not in placed}
        if changed and results.of(full.settings):
            rows = sorted((variant(settings, full.settings) for settings in changed.values()), key=lambda r: r.label)
            yield Sheet.of_rows(f"ablation-{method}", ablation, [full, *rows, supervised], asked, results)


def _same_row(settings: Settings, full: Settings) -> bool:
    names = {"method", "budget", "dataset", "labels", "backbone"}
    return settings.model_dump(include=names) == full.model_dump(include=names)


def _leftovers(folder: Path, expected: dict[Path, str | Picture]) -> list[Path]:
    """Tables and figures whose records are gone or stale."""
    ours = re.compile(rf"({'|'.join([*TARGETS, report.HEADLINE])})(-[\w-]+)?\.(csv|md|tex|png)")
    found = [path for place in ("", *BUDGETS) for path in sorted((folder / place).glob("*.*"))]
    return [path for path in found if ours.fullmatch(path.name) and path not in expected]


def _require(folder: Path) -> None:
    if not folder.is_dir():
        raise ReliaMatchError(f"There is no {folder}. The shipped results come with a checkout of the repository.")
