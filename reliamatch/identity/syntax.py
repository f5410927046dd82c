"""Source code reduced to what it does."""

import ast
import hashlib
from collections.abc import Iterable
from typing import Any


def canonical(node: Any) -> str:
    """A syntax tree as text, without docstrings. Unlike `ast.dump`, it is the same in every version of Python."""
    if isinstance(node, list):
        return f"[{','.join(canonical(item) for item in node if not _is_idle(item))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
    fields.pop("is_lazy", None)  # Python 3.15 gives it to every import
    return f"{type(node).__name__}({','.join(f'{name}={canonical(value)}' for name, value in fields.items())})"


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()[:12]


def _is_idle(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
