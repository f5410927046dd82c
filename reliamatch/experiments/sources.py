"""A researcher's own files, named on the command line: a method, a filter, or a data set."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from reliamatch.data.catalog import DATASETS
from reliamatch.errors import ReliaMatchError, check_name
from reliamatch.experiments import CHECKOUT
from reliamatch.method import Method

LOADED: dict[str, str] = {}  # each source that this process has loaded, and the name that it goes by


def project_path(path: str | Path) -> Path:
    """Inside a checkout, relative to its top: Jupyter starts in a notebook's folder, and make at the top."""
    return (CHECKOUT if Path.cwd().is_relative_to(CHECKOUT) else Path.cwd()) / Path(path).expanduser()


def load(source: str) -> str:
    """Register `FILE.py:CLASS` as a method, or a folder or .npz file as a data set. Returns its name."""
    if is_code(source):
        method = defined(source, "method")
        if not (isinstance(method, type) and issubclass(method, Method) and "id" in vars(method)):
            raise ReliaMatchError(f"{source} should be a subclass of reliamatch.Method with an id of its own.")
        name = method.id
    else:
        from reliamatch.own_data import register_dataset

        path = project_path(source)
        name = path.name if path.is_dir() else path.stem
        if name == "own" or (name in DATASETS and not DATASETS[name].digest):
            name = f"{name}-own"
        register_dataset(name, path)
    LOADED[source] = name
    return name


def is_code(source: str) -> bool:
    return source.rpartition(":")[0].endswith(".py")


def defined(source: str, kind: str) -> Any:
    """The function or class in `FILE.py:NAME`. As in a script, the file can import the files beside it."""
    file, _, name = source.strip().rpartition(":")
    if not (path := project_path(file)).is_file():
        raise ReliaMatchError(f"The {kind} {source!r} should be FILE.py:NAME, with a file that exists.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[f"own_{path.stem}"] = ModuleType(f"own_{path.stem}")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return getattr(module, check_name(kind, name, (name for name, value in vars(module).items() if callable(value))))
