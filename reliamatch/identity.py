"""A fingerprint of a researcher's own code, so that an edited filter or method never reuses an old run."""

import dis
import functools
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch


def describe(thing: Any) -> str:
    """`name:digest` of a function or class: its code, and the values and other user code that it refers to."""
    digest = hashlib.sha256()
    for part in _parts(thing, {}):
        digest.update(part.encode() if isinstance(part, str) else part)
    return f"{getattr(thing, '__name__', type(thing).__name__)}:{digest.hexdigest()[:12]}"


def is_library_code(thing: Any) -> bool:
    """Whether a module, class or function belongs to Python, to an installed package or to this one."""
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None) or "builtins"
    package = name.split(".")[0]
    if package == "__main__":
        return False
    return package == "reliamatch" or package in sys.stdlib_module_names or _is_installed(package)


@functools.cache
def _is_installed(package: str) -> bool:
    """Wherever pip puts a package, it puts its metadata beside it."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is not None and any(Path(file).parents[file.endswith("__init__.py")].glob("*.dist-info"))


def _parts(thing: Any, seen: dict[int, Any]) -> Iterator[str | bytes]:
    children: list[Any] = []
    if isinstance(thing, str | bytes | int | float | None):
        yield repr(thing)
    elif id(thing) not in seen:
        seen[id(thing)] = thing  # kept alive, so that its id is not given to another object
        if isinstance(thing, torch.Tensor | np.ndarray):
            yield repr(thing.tolist())
        elif isinstance(thing, CodeType):  # not its source: a notebook cell has no file, and a file may have changed
            children = [thing.co_code, thing.co_names, thing.co_consts]
        elif isinstance(thing, ModuleType | type | FunctionType) and is_library_code(thing):
            yield thing.__name__
        elif isinstance(thing, FunctionType):
            used = [thing.__globals__.get(name) for name in _global_names(thing.__code__)]
            closure = [cell.cell_contents for cell in thing.__closure__ or ()]
            children = [thing.__code__, thing.__defaults__, thing.__kwdefaults__, used, closure]
        elif isinstance(thing, ModuleType | type):
            members = {name: value for name, value in vars(thing).items() if callable(value) or name[:2] != "__"}
            children = [members, getattr(thing, "__bases__", ())]
        elif isinstance(thing, functools.partial):
            children = [thing.func, thing.args, thing.keywords]
        elif isinstance(thing, MethodType | classmethod | staticmethod):
            children = [thing.__func__, getattr(thing, "__self__", None)]
        elif isinstance(thing, dict):
            children = list(thing.items())
        elif isinstance(thing, list | tuple | set | frozenset):
            children = list(thing) if isinstance(thing, list | tuple) else sorted(thing, key=repr)
        else:
            children = [type(thing), vars(thing) if hasattr(thing, "__dict__") else repr(thing)]
    for child in children:
        yield from _parts(child, seen)


def _global_names(code: CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return names + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _global_names(inner)]
