"""The docs' examples run, and their links lead somewhere."""

import re
from dataclasses import replace
from pathlib import Path

import nbformat
import papermill
import pytest

from reliamatch import recipes
from reliamatch.data.catalog import DATASETS
from reliamatch.experiments.notebooks import ThisInterpreter

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "paper_results" / "README.md"]


@pytest.mark.parametrize(("page", "lines"), [("python.md", 4), ("tuning.md", 1), ("data-sets.md", 1)])
def test_the_examples_run(page, lines, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(recipes.BUDGETS["demo"], "images", 12_000)
    monkeypatch.setitem(DATASETS, "noise", replace(DATASETS["digits"], digest="so that it is removed again"))
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)), {})
    assert len(capsys.readouterr().out.splitlines()) >= lines


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_walkthrough_runs_and_shows_the_packages_code(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks" / "01_walkthrough.ipynb", as_version=4)
    (second_round,) = (cell for cell in notebook.cells if cell.source.startswith("second = "))
    notebook.cells.append(nbformat.v4.new_code_cell(second_round.source))  # again, after the whole loop has run
    executed = papermill.execute_notebook(
        notebook,
        tmp_path / "executed.ipynb",
        {"OUT": str(tmp_path)},
        kernel_name="python3",
        kernel_manager_class=ThisInterpreter,
        progress_bar=False,
    )
    shown = [output["data"] for cell in executed.cells for output in cell.get("outputs", ()) if "data" in output]
    assert sum("image/png" in data or "image/jpeg" in data for data in shown) == 9
    assert any("def confidence_threshold" in data.get("text/markdown", "") for data in shown)
    listings = [data["text/plain"] for data in shown if data.get("text/markdown", "").startswith("```")]
    assert max(len(line) for text in listings for line in text.splitlines()) <= 91  # what a 1280-pixel window shows
    assert any(re.search(r"printed +[1-9]\S* +0\n", data["text/plain"]) for data in shown)  # Eq. 7 admits nobody
    assert [data["text/plain"] for data in shown].count(shown[-1]["text/plain"]) == 2
