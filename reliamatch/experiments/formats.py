"""Tables as CSV, Markdown, LaTeX and terminal text, and figures as PNG. Whatever a cell holds stays text."""

import csv
import io
import re
import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from reliamatch.experiments.style import png

LATEX = {letter: "\\" + letter for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "Π": r"$\Pi$",
    "Γ": r"$\Gamma$",
    "\n": " ",
}


@dataclass(repr=False)
class Table:
    name: str
    title: str
    caption: str
    cells: list[dict[str, str]]  # for people
    values: list[dict[str, Any]]  # for programs
    notes: list[str] = field(default_factory=list)
    saved_in: Path | None = None

    def files(self) -> dict[str, str]:
        return {
            f"{self.name}.csv": as_csv(self.values),
            f"{self.name}.md": f"# {markdown(self.title)}\n\n{self.body()}",
            f"{self.name}.tex": self.latex(),
        }

    def body(self) -> str:
        """In Markdown, without the title."""
        notes = [markdown(note) for note in self.notes]
        return "\n\n".join([markdown(self.caption), markdown_table(self.cells), *notes]) + "\n"

    def latex(self) -> str:
        header, *rows = (" & ".join(map(latex, row)) + r" \\" for row in _grid(self.cells))
        lines = [
            r"% Needs \usepackage{booktabs, graphicx}",
            r"\begin{table}",
            rf"\caption{{{latex(f'{self.title}. {self.caption}')}}}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(_grid(self.cells)[0])}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            *(rf"\par{{\footnotesize {latex(note)}}}" for note in self.notes),
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def _repr_markdown_(self) -> str:
        return f"**{markdown(self.title)}**\n\n{self.body()}"

    def __repr__(self) -> str:
        grid = _grid(self.cells)
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        grid.insert(1, ["-" * width for width in widths])
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in grid]
        caption, *notes = (textwrap.fill(text, 110) for text in (self.caption, *self.notes))
        saved = [f"Table: {self.saved_in / self.name}.md (and .csv, .tex)"] if self.saved_in else []
        return "\n".join([self.title, caption, "", *rows, "", *notes, *saved])


@dataclass(repr=False)
class Picture:
    name: str
    figure: Figure
    saved_in: Path | None = None

    @cached_property
    def content(self) -> bytes:
        return png(self.figure)

    def files(self) -> dict[str, bytes]:
        return {f"{self.name}.png": self.content}

    def _repr_png_(self) -> bytes:
        return self.content

    def __repr__(self) -> str:
        return f"Figure: {(self.saved_in or Path()) / self.name}.png"


def as_csv(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return f"{round(value, 4) + 0:.10g}"  # adding 0 turns -0.0 into 0.0
        # A spreadsheet would run text that starts like a formula.
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([*map(list, rows[:1]), *([cell(value) for value in row.values()] for row in rows)])
    return text.getvalue()


def markdown(text: str) -> str:
    """Underscores inside words mean nothing to Markdown, and are left alone."""
    text = re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;")


def markdown_table(cells: list[dict[str, str]]) -> str:
    grid = [[markdown(cell) for cell in row] for row in _grid(cells)]
    grid.insert(1, ["---"] * len(grid[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in grid)


def latex(text: str) -> str:
    return "".join(LATEX.get(letter, letter) for letter in text)


def _grid(cells: list[dict[str, str]]) -> list[list[str]]:
    return [list(cells[0]), *(list(row.values()) for row in cells)] if cells else [["No run has finished."]]
