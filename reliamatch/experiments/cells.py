"""Reads the notebooks as plain JSON. A notebook is an experiment if it has a cell tagged `runs`."""

import ast
import json
from pathlib import Path

from reliamatch.errors import check_name
from reliamatch.experiments import CHECKOUT

IN_A_WHEEL = CHECKOUT / "reliamatch" / "notebooks"
FOLDER = IN_A_WHEEL if IN_A_WHEEL.is_dir() else CHECKOUT / "notebooks"


def experiments() -> dict[str, Path]:
    """By name: `04_table3.ipynb` is `table3`."""
    return {path.stem[3:]: path for path in sorted(FOLDER.glob("[0-9][0-9]_*.ipynb")) if tagged(path, "runs")}


def source(target: str) -> Path:
    known = experiments()
    return known[check_name("target", target, known)]


def tagged(path: Path, tag: str) -> list[str]:
    cells = json.loads(path.read_bytes())["cells"]
    return ["".join(cell["source"]) for cell in cells if tag in cell["metadata"].get("tags", ())]


def declared(path: Path) -> list[str]:
    """The names of a notebook's parameters."""
    names = (node for cell in tagged(path, "parameters") for node in ast.walk(ast.parse(cell)))
    return [node.id for node in names if isinstance(node, ast.Name) and node.id.isupper()]
