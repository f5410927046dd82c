"""Which code and which machine produced a result."""

import os
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy
import timm
import torch
import torchvision

import reliamatch
from reliamatch.engine.runtime import Runtime


@cache
def commit() -> str:
    """The checkout's commit, with "+" if the package has been edited. RELIAMATCH_COMMIT names it for a bare copy."""
    if named := os.environ.get("RELIAMATCH_COMMIT"):
        return named
    checkout = Path(reliamatch.__file__).parents[1]
    if not (checkout / ".git").exists():  # an installed copy, which may well lie inside someone else's repository
        return "unknown"

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()

    try:
        return git("rev-parse", "--short=10", "HEAD") + ("+" if git("status", "--porcelain", "reliamatch") else "")
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def versions() -> dict[str, str]:
    modules = reliamatch, torch, torchvision, timm, numpy
    return {"python": platform.python_version()} | {module.__name__: str(module.__version__) for module in modules}


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def peak_memory_mib(runtime: Runtime) -> dict[str, int]:
    peaks = {}
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peaks["ram"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // 2**20
    if runtime.device.type == "cuda":
        peaks["gpu"] = torch.cuda.max_memory_reserved(runtime.device) // 2**20
    return peaks
