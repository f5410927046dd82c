"""Files that are whole or absent, and nested tensors stored without pickle.

Only the two functions for tensors import torch, so that commands which need none start quickly.
"""

import glob
import json
import os
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import safetensors

from reliamatch.errors import DamagedFile, ReliaMatchError, WriteFailed


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder of `path`, and report a failure to write there in one line."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except filelock.Timeout:  # an OSError too
        raise
    except OSError as error:
        reason = "a file is in the place of its folder" if isinstance(error, FileExistsError) else error.strerror
        raise WriteFailed(f"Could not write {path}: {reason}. What was saved before is intact.") from error


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step. A crash or a full disk leaves the old file as it was."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except FileNotFoundError:
            if not path.exists():  # otherwise another writer has just finished, and has swept our file away
                raise
        finally:
            partial.unlink(missing_ok=True)
    _sweep(path)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _sweep(path)


def set_aside(path: Path) -> None:
    """Rename a damaged file and say so, so that a new one can take its place and nothing is deleted."""
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
    target = next(name for name in names if not name.exists())
    with writing(target):
        path.rename(target)
    warnings.warn(f"{path} was damaged, and has been set aside as {target.name}.", stacklevel=2)


def _sweep(path: Path) -> None:
    """Delete what processes that were killed while writing `path` left behind."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.partial"):
        with suppress(OSError):
            leftover.unlink()


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock between processes, which ends with its holder. Without `wait`, a taken one raises `Timeout`."""
    lock = filelock.FileLock(path, timeout=-1 if wait else 0)
    with writing(path):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def format_stamp(kind: str, version: int) -> str:
    return f"{kind}/{version}"


def check_format(path: Path, found: object, kind: str, version: int, oldest: int | None = None) -> None:
    """Stop unless a file's format stamp is `kind/version`, or that of an earlier version from `oldest` on."""
    if found not in [format_stamp(kind, known) for known in range(oldest or version, version + 1)]:
        raise ReliaMatchError(
            f"{path} has the format {found!r}, and this release reads {format_stamp(kind, version)!r}. "
            "If a later release wrote it, upgrade reliamatch."
        )


def save_tree(path: Path, tree: Any, kind: str, version: int) -> None:
    """Save dicts and lists of tensors and JSON values as one safetensors file."""
    import safetensors.torch
    import torch

    tensors: dict[str, torch.Tensor] = {}

    def refer_to(tensor: torch.Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = tensor.detach().to("cpu", copy=True).contiguous()
        return {"$tensor": key}

    metadata = {"format": format_stamp(kind, version), "tree": json.dumps(tree, default=refer_to)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load_tree(path: Path, kind: str, version: int, oldest: int | None = None) -> Any:
    """Read what `save_tree` wrote, onto the CPU."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format(path, metadata.get("format"), kind, version, oldest)
            return json.loads(
                metadata["tree"],
                object_hook=lambda node: file.get_tensor(node["$tensor"]).clone() if "$tensor" in node else node,
            )
    except (safetensors.SafetensorError, OSError) as error:
        failure = ReliaMatchError if isinstance(error, OSError) else DamagedFile
        raise failure(f"{path} is not a readable {kind} file ({error}).") from error
