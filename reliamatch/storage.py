"""Files that are whole or absent, and nested tensors stored without pickle."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from reliamatch.errors import ReliaMatchError


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step. A crash or a full disk leaves the old file as it was."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ReliaMatchError(f"Could not write {path}: {error.strerror}. What was saved before is intact.") from error


def remove(path: Path) -> None:
    """Delete a file, and whatever a process that was killed while writing it left behind."""
    for file in [path, *path.parent.glob(f".{path.name}.*.partial")]:
        file.unlink(missing_ok=True)


def check_format(path: Path, found: object, kind: str, version: int) -> None:
    """Stop unless a file's format stamp is `kind/version`."""
    if found != f"{kind}/{version}":
        raise ReliaMatchError(
            f"{path} has the format {found!r}, and this release reads '{kind}/{version}'. "
            "If a later release wrote it, upgrade reliamatch."
        )


def save_tree(path: Path, tree: Any, kind: str, version: int) -> None:
    """Save dicts and lists of tensors and JSON values as one safetensors file."""
    tensors: dict[str, torch.Tensor] = {}

    def set_aside(tensor: torch.Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = tensor.detach().to("cpu", copy=True).contiguous()
        return {"$tensor": key}

    metadata = {"format": f"{kind}/{version}", "tree": json.dumps(tree, default=set_aside)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load_tree(path: Path, kind: str, version: int) -> Any:
    """Read what `save_tree` wrote, onto the CPU."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format(path, metadata.get("format"), kind, version)
            return json.loads(
                metadata["tree"],
                object_hook=lambda node: file.get_tensor(node["$tensor"]).clone() if "$tensor" in node else node,
            )
    except (safetensors.SafetensorError, OSError) as error:
        raise ReliaMatchError(f"{path} is not a readable {kind} file ({error}).") from error
