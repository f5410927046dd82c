"""What has no baseline to race: the filters on a large pool."""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from reliamatch.config import FilterSettings
from reliamatch.engine.runtime import Runtime
from reliamatch.experiments.provenance import peak_memory_mib
from reliamatch.filters import Evidence, select

WIDTH, CLASSES, LABELED = 384, 1000, 10_000


def filter_cost(pool: int) -> dict[str, Any]:
    """Seconds for all three filters, and the memory that they need beyond their input."""
    torch.manual_seed(0)
    features, probabilities, labeled = torch.randn(pool, WIDTH), torch.rand(pool, CLASSES), torch.randn(LABELED, WIDTH)
    evidence = Evidence(torch.arange(pool), features, probabilities, labeled, torch.arange(LABELED) % CLASSES)
    cpu = Runtime.detect("cpu")
    before, began = peak_memory_mib(cpu).get("ram", 0), time.perf_counter()
    select(evidence, FilterSettings())
    seconds = time.perf_counter() - began
    return {"seconds": round(seconds, 2), "extra_memory_mib": peak_memory_mib(cpu).get("ram", 0) - before}


def measure_costs(pools: tuple[int, ...] = (250_000, 1_000_000)) -> Iterator[dict[str, Any]]:
    for pool in pools:  # each in a new process, because a process's peak memory only rises
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            yield {"case": f"filters, {pool} x {WIDTH} features, {CLASSES} classes"} | fresh.submit(
                filter_cost, pool
            ).result()
