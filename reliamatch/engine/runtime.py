"""Where and how a run computes. None of this is part of a run's identity."""

import ctypes
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch

from reliamatch.config import derive_seed
from reliamatch.errors import ReliaMatchError, notify


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    half_precision: bool = False  # bfloat16 arithmetic over float32 weights
    compile: bool = False
    graphs: bool = False  # replay each training step as one CUDA graph

    @classmethod
    def detect(cls, device: str | torch.device | None = None, **overrides: Any) -> Self:
        """The fastest safe choices for `device`. By default that is the first of `usable_devices`."""
        try:
            chosen = torch.ones(1, device=usable_devices()[0] if device is None else device).device  # runs a kernel
        except (RuntimeError, AssertionError) as error:
            reason = str(error).splitlines()[0]
            if device is not None:
                raise ReliaMatchError(f"The device {device!r} cannot be used: {reason}") from error
            notify(f"The GPU is not used: {reason}")
            chosen = torch.device("cpu")
        cuda = chosen.type == "cuda"
        if cuda:
            half = torch.cuda.get_device_capability(chosen) >= (8, 0)
        else:  # without these instructions bfloat16 is emulated, and slower than float32
            has = torch.cpu.get_capabilities()
            half = chosen.type == "cpu" and bool(has.get("avx512_bf16") or has.get("amx_bf16"))
        return cls(chosen, **{"half_precision": half, "compile": cuda, "graphs": cuda} | overrides)

    @property
    def name(self) -> str:
        """`cpu`, `mps` or the GPU's full name."""
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type

    def tune_process(self) -> None:
        """Process-wide switches that make steps faster. Training and embedding call this when they start."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = True
        elif platform.libc_ver()[0] == "glibc":
            # By default each step's activations go back to the kernel and are faulted in again by the next.
            trim_threshold, mmap_threshold = -1, -3
            ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
            ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    @contextmanager
    def seeded(self, *parts: object) -> Iterator[None]:
        """Make random draws a function of `parts` alone, and leave the caller's generators as they were.

        With every block of steps seeded like this, a checkpoint needs no generator state.
        """
        seed, cuda = derive_seed(*parts), self.device.type == "cuda"
        with torch.random.fork_rng([self.device] if cuda else [], device_type="cuda"):
            torch.default_generator.manual_seed(seed)
            if cuda:
                torch.cuda.default_generators[self.device.index].manual_seed(seed)
            elif self.device.type == "mps":
                torch.mps.manual_seed(seed)
            yield


def usable_devices() -> tuple[str, ...]:
    """Every CUDA GPU that works, else MPS, else the CPU. One line says why a GPU is left out."""
    with warnings.catch_warnings(record=True, action="always") as complaints:
        starts = torch.cuda.is_available()
    count = torch.cuda.device_count()  # this asks the driver, and also counts GPUs that CUDA cannot start
    if count and not starts:
        reason = str(complaints[0].message).splitlines()[0] if complaints else "CUDA cannot start."
        notify(f"The GPU is not used: {reason}")
    gpus = tuple(f"cuda:{index}" for index in range(count if starts else 0) if _has_kernels(index))
    return gpus or ("mps" if torch.backends.mps.is_available() else "cpu",)


def _has_kernels(index: int) -> bool:
    """Binary code runs on later GPUs of its major version, and PTX on every later one. This opens no CUDA context."""
    has = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none on ROCm
    fits = [(int(major), int(minor)) <= has and (kind != "sm" or int(major) == has[0]) for kind, major, minor in built]
    if fits and not any(fits):
        notify(f"GPU {index} is not used: this build of torch has no kernels for its capability, {has[0]}.{has[1]}.")
    return any(fits) or not fits
