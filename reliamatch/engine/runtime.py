"""Where and how a run computes. None of this is part of a run's identity."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch

from reliamatch.config import derive_seed
from reliamatch.errors import ReliaMatchError


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    half_precision: bool = False  # bfloat16 arithmetic over float32 weights
    compile: bool = False
    graphs: bool = False  # replay each training step as one CUDA graph

    @classmethod
    def detect(cls, device: str | torch.device | None = None, **overrides: Any) -> Self:
        """The fastest safe choices for `device`. By default that is CUDA, else MPS, else the CPU."""
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        try:
            device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise ReliaMatchError(f"The device {device!r} cannot be used: {str(error).splitlines()[0]}") from error
        cuda = device.type == "cuda"
        if cuda:
            half = torch.cuda.get_device_capability(device) >= (8, 0)
        else:  # without these instructions bfloat16 is emulated, and slower than float32
            half = device.type == "cpu" and (
                torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
            )
        return cls(device, **{"half_precision": half, "compile": cuda, "graphs": cuda} | overrides)

    @property
    def name(self) -> str:
        """`cpu`, `mps` or the GPU's full name."""
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type

    def tune_process(self) -> None:
        """Process-wide switches that make steps faster."""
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
