"""Notices edits to the package's own training code.

released.json has a digest of each file as it was released. Runs of that code carry no fingerprint, so the shipped
records stay valid when `make pin` renews the digests after a change that moves no weight.
"""

import ast
import json
from functools import cache
from pathlib import Path

from reliamatch.config import ALGORITHM_VERSION
from reliamatch.identity.syntax import canonical, digest

PACKAGE = Path(__file__).parents[1]
RELEASED = Path(__file__).with_name("released.json")
# What can change any run's weights or its measured error. A method's own files count for its runs alone.
SHARED = ["augment", "backbones", "config", "convolution", "extras", "filters", "loop", "method", "own_data"]
SHARED += ["whitening", "winograd", "experiments/run", "experiments/frozen"]
SHARED += ["data/*", "engine/*"]
METHODS = ["recipes", "baselines/*"]


def digests(patterns: list[str]) -> dict[str, str]:
    """By file name, as the files are on disk now."""
    return {_name(path): _digest(path.read_bytes()) for path in _paths(patterns)}


def _paths(patterns: list[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in PACKAGE.glob(f"{pattern}.py") if path.stem.isidentifier())


def _name(path: Path) -> str:
    return path.relative_to(PACKAGE).as_posix()


@cache
def _digest(source: bytes) -> str:
    try:
        return digest([canonical(ast.parse(source))])
    except SyntaxError:  # a file in the middle of an edit
        return digest([repr(source)])


def edits(method: type) -> str:
    """Empty for the released code. Otherwise the edited files that this method's runs depend on, and a digest."""
    released, own = _released(), _method_files(method)
    now = digests(SHARED + [name.removesuffix(".py") for name in own])
    # A file that changed while this process ran may or may not have been reloaded, so it passes for neither version.
    then = {_name(path): _digest(source) for path, source in AT_IMPORT.items() if _name(path) in now}
    states = {name: sorted({found, then.get(name, found)}) for name, found in now.items()}
    edited = {name: state for name, state in sorted(states.items()) if state != [released.get(name)]}
    return f"{'+'.join(Path(name).stem for name in edited)}:{digest([repr(edited)])}" if edited else ""


def pin() -> None:
    """Declare the code on disk to be the released one."""
    RELEASED.write_text(json.dumps({"algorithm": ALGORITHM_VERSION} | digests(SHARED + METHODS), indent=1) + "\n")


@cache
def _released() -> dict[str, str]:
    return json.loads(RELEASED.read_bytes())


@cache
def _method_files(method: type) -> set[str]:
    """Those of the package that define the method or its bases, and all that they import from it, at any depth."""
    if not method.__module__.startswith("reliamatch."):  # a researcher's own may borrow from any of ours
        return {_name(path) for path in _paths(METHODS)} & _released().keys()
    waiting, found = [base.__module__ for base in method.__mro__], set()
    while waiting:
        package, *names = waiting.pop().split(".")
        name = "/".join(names) + ".py"
        if package == "reliamatch" and name not in found and (PACKAGE / name).is_file():
            found.add(name)
            if names[0] == "baselines" or name not in _released():
                waiting += _imports(PACKAGE / name)
    return found


def _imports(path: Path) -> list[str]:
    """Every module that a file may import. A name in `from ... import` may be one too."""
    modules, folders = [], path.relative_to(PACKAGE.parent).parts
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = ".".join([*(folders[: -node.level] if node.level else ()), *filter(None, [node.module])])
            modules += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return [module for module in modules if module != "reliamatch.errors"]


AT_IMPORT = {path: path.read_bytes() for path in _paths(SHARED + METHODS)}
