"""The fingerprint of a researcher's own filter or method: its source, the user code that it uses, and their values."""

import ast
import dis
import functools
import hashlib
import importlib
import linecache
import logging
import random
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from reliamatch.identity.syntax import canonical, digest

_BEFORE_RUNNING: dict[str, str] = {}  # a fingerprint that running the code led to, and the one that it started from


def describe(thing: Any) -> str:
    """`name:digest` of a function, a class or a callable object."""
    found = f"{getattr(thing, '__name__', type(thing).__name__)}:{digest(_parts(thing, {}))}"
    return _BEFORE_RUNNING.get(found, found)


@contextmanager
def running(things: Sequence[Any]) -> Iterator[None]:
    """What this code changes as it runs, such as a counter or a log, is no edit. Every other change is."""
    before = [describe(thing) for thing in things]
    try:
        yield
    finally:
        _BEFORE_RUNNING.update(zip(map(describe, things), before, strict=True))


def is_library_code(thing: Any) -> bool:
    """Whether a module, class or function belongs to Python, to an installed package or to this one."""
    if isinstance(thing, FunctionType):  # a decorator's wrapper carries the module name of what it wraps
        name = thing.__globals__.get("__name__") or "__main__"
    else:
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


def _parts(thing: Any, seen: dict[int, Any]) -> Iterator[str]:
    """This follows the objects that are loaded and not the files, which may have been edited since."""
    if type(thing).__name__ == "lazy_import":  # what Python 3.15's `lazy import` binds, until the name is first used
        with suppress(ImportError):
            thing = thing.resolve()
    if isinstance(thing, str | bytes | int | float | None):
        yield repr(thing)
    elif id(thing) not in seen:
        seen[id(thing)] = thing  # kept alive, so that its id is not given to another object
        for child in _children(thing):
            yield from _parts(child, seen)


def _children(thing: Any) -> list[Any]:
    if isinstance(thing, ModuleType | type | FunctionType) and is_library_code(thing):
        return [thing.__name__, vars(thing).get("__wrapped__")]
    match thing:
        case FunctionType():
            return _function(thing)
        case ModuleType() | type():
            members = {name: value for name, value in vars(thing).items() if callable(value) or name[:2] != "__"}
            return [members, getattr(thing, "__bases__", ())]
        case property():
            return [thing.fget, thing.fset]
        case functools.partial():
            return [thing.func, thing.args, thing.keywords]
        case MethodType() | classmethod() | staticmethod():
            return [thing.__func__, getattr(thing, "__self__", None)]
        case torch.Tensor():
            return [thing.detach().cpu().to(torch.promote_types(thing.dtype, torch.float32)).numpy()]
        case np.ndarray():
            content = thing.tolist() if thing.dtype.hasobject else hashlib.sha256(thing.tobytes()).digest()
            return [thing.shape, content]
        case np.random.Generator():  # one that was given no seed has 128 random bits, and is alike in every process
            seed = getattr(thing.bit_generator.seed_seq, "entropy", None)
            return [] if isinstance(seed, int) and seed >= 2**64 else [thing.bit_generator.state]
        case np.random.RandomState() | torch.Generator():
            return [thing.get_state()]
        case random.Random():
            return [thing.getstate()]
        case logging.Logger():
            return []
        case dict():
            return list(thing.items())
        case list() | tuple():
            return [len(thing), *thing]
        case set() | frozenset():
            return sorted(thing, key=repr)
    if hasattr(thing, "__dict__"):
        return [type(thing), {name: value for name, value in vars(thing).items() if name != "__doc__"}]
    slots = [getattr(thing, name, None) for name in getattr(thing, "__slots__", ())]
    return [type(thing), slots, re.sub(r"0x[0-9a-fA-F]+", "", repr(thing))]


def _function(function: FunctionType) -> list[Any]:
    code, namespace = function.__code__, function.__globals__
    steps = [step for inner in _nested(code) for step in dis.get_instructions(inner)]
    used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    values = {name: namespace[name] for name in sorted(used) if name in namespace}
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    text = canonical(definition) if (definition := _definition(code)) else _listing(code)
    return [text, function.__defaults__, function.__kwdefaults__, values, closure, list(_imported(steps, namespace))]


def _definition(code: CodeType) -> ast.AST | None:
    """A function's parsed source, from its file or its notebook cell. None if that is gone or is no longer its own."""
    linecache.checkcache(code.co_filename)
    source, lines = "".join(linecache.getlines(code.co_filename)), {code.co_firstlineno}
    with suppress(SyntaxError):
        if Path(code.co_filename).is_file():  # a cell cannot change, but a file can
            fresh, live = _nested(compile(source, code.co_filename, "exec", dont_inherit=True)), _listing(code)
            named = (one for one in fresh if one.co_qualname == code.co_qualname)
            lines = {one.co_firstlineno for one in named if _listing(one) == live}
        found = [
            node
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.FunctionDef | ast.Lambda)
            and getattr(node, "name", "<lambda>") == code.co_name
            and [*getattr(node, "decorator_list", ()), node][0].lineno in lines
        ]
        return found[0] if len(found) == 1 else None
    return None


def _listing(code: CodeType) -> str:
    """A function's instructions, for code with no source, such as that typed at Python's prompt."""

    def operand(value: Any) -> Any:
        return sorted(map(repr, value)) if isinstance(value, frozenset) else getattr(value, "co_name", value)

    return repr([(step.opname, operand(step.argval)) for one in _nested(code) for step in dis.get_instructions(one)])


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(one for inner in code.co_consts if isinstance(inner, CodeType) for one in _nested(inner))]


def _imported(steps: list[dis.Instruction], namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """The modules that a function imports when it is called."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                yield importlib.__import__(step.argval, namespace, None, names.argval or ["__name__"], level.argval)
