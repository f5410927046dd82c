"""The shipped results: adding runs to them, and executing the notebooks that draw them."""

import os
from collections import Counter
from pathlib import Path

import nbformat

from reliamatch.engine.storage import write_atomically
from reliamatch.errors import ReliaMatchError, check_name
from reliamatch.experiments import REDRAW, SHIPPED, cells, notebooks

START, END = "<!-- results:start -->", "<!-- results:end -->"


def publish(out: Path, folder: Path, budget: str | None = None, replace: bool = False) -> Counter[str]:
    """Copy a user's records of committed code into the shipped results, and redraw."""
    from reliamatch.experiments.merge import merge_records
    from reliamatch.recipes import BUDGETS

    _require(folder)
    budget = budget and check_name("budget", budget, BUDGETS)
    counts = merge_records(out, folder, replace, budget, committed_only=True)
    counts["files redrawn"] = len(redraw(folder))
    return counts


def redraw(folder: Path) -> list[Path]:
    """Execute each experiment's notebook up to its parameters, all in one kernel. Returns the files that changed.

    That saves the tables, the figures and the report. The notebooks keep their outputs, and the README its headline.
    """
    _require(folder)
    paths, readme = list(cells.experiments().values()), folder.resolve().parent / "README.md"
    before = _contents(folder, readme, *paths)
    sources = [nbformat.read(path, as_version=4) for path in paths]
    shown = [cell for notebook in sources for cell in (nbformat.v4.new_code_cell("%reset -f"), *_shown(notebook))]
    executed, problem = notebooks.run_cells(shown, {}, {REDRAW: str(folder.resolve())})
    if problem:
        raise ReliaMatchError(problem)
    saved = {path.name for _, files in notebooks.saved_outputs(executed) for path in files}
    for path in folder.glob("*.*"):  # of a result whose records are gone
        if path.stem in cells.experiments() and path.name not in saved:
            path.unlink()

    for cell, done in zip(shown, executed, strict=True):
        if cell.cell_type == "code":
            cell.outputs = done.outputs
    for notebook, path in zip(sources, paths, strict=True) if folder.resolve() == SHIPPED else ():
        notebooks.save(notebook, path, last=len(_shown(notebook)))
    head, _, rest = before.get(readme, b"").decode().partition(START)
    if END in rest:
        table = (folder / "headline.md").read_text(encoding="utf-8").partition("\n")[2]
        picture = f"![Test error against images trained]({folder.resolve().name}/headline.png)"
        write_atomically(readme, f"{head}{START}\n{table}\n{picture}\n\n{rest[rest.index(END) :]}")
    after = _contents(folder, readme, *paths)
    return sorted(Path(os.path.relpath(path)) for path in before | after if before.get(path) != after.get(path))


def _shown(notebook: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    ends = (number for number, cell in enumerate(notebook.cells) if "parameters" in cell.metadata.get("tags", ()))
    return notebook.cells[: next(ends, None)]


def _contents(folder: Path, *others: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in (*folder.iterdir(), *others) if path.is_file()}


def _require(folder: Path) -> None:
    if not folder.is_dir():
        raise ReliaMatchError(f"There is no {folder}. The shipped results come with a checkout of the repository.")
