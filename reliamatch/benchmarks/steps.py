"""Times whole training steps against the baselines, in turn within one process."""

import gc
import importlib.util
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from reliamatch.benchmarks import contenders
from reliamatch.config import Settings
from reliamatch.data.catalog import read_dataset
from reliamatch.data.training import UNLABELED, TrainingData
from reliamatch.engine.runtime import Runtime
from reliamatch.experiments.cost import images_per_second
from reliamatch.recipes import recipe

TURNS = 5
# A DataLoader's workers fill their queues while the others run, so each turn starts by using up that head start.
PREFETCHED_BATCHES_PER_WORKER = 2


@dataclass
class Contender:
    steps: Iterator[int]
    runtime: Runtime
    head_start: int = 0
    setup_seconds: float = 0.0
    peak_mib: int | None = None
    speeds: list[float] = field(default_factory=list)

    def start(self) -> None:
        """Set up, compile and take the first steps, apart from the timed ones."""
        cuda = self.runtime.device.type == "cuda"
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        before, began = torch.cuda.memory_allocated() if cuda else 0, time.perf_counter()
        self._advance(2)
        self.setup_seconds = time.perf_counter() - began
        if cuda:
            self.peak_mib = (torch.cuda.max_memory_allocated() - before) // 2**20

    def take_turn(self, seconds: float) -> None:
        self._advance(self.head_start)
        self.speeds.append(images_per_second(self.steps, self.runtime, seconds))

    def _advance(self, count: int) -> None:
        for _ in range(count):
            next(self.steps)
        self.runtime.synchronize()

    def summary(self, prefix: str = "") -> dict[str, Any]:
        median = statistics.median(self.speeds)
        values = {
            "images_per_second": round(median),
            "spread_percent": round(100 * (max(self.speeds) - min(self.speeds)) / median, 1),
            "setup_seconds": round(self.setup_seconds, 1),
            "peak_gpu_mib": self.peak_mib,
        }
        return {prefix + name: value for name, value in values.items()}


def compare(case: str, settings: Settings, runtime: Runtime, root: Path, seconds: float) -> list[dict[str, Any]]:
    """One row for each baseline. Every turn of every contender lasts about `seconds`."""
    (images, labels), _, classes = read_dataset("cifar10", root.resolve())
    head_start = PREFETCHED_BATCHES_PER_WORKER * contenders.cores()
    if settings.method == "fixmatch":
        data = TrainingData(
            images, labels.index_fill(0, torch.arange(settings.labels, len(labels)), UNLABELED), classes
        )
        baselines = {"usb": Contender(contenders.usb(root, settings, runtime), runtime, head_start)}
    else:
        data = TrainingData(images, labels, classes)
        baselines = {"dataloader": Contender(contenders.dataloader(data, settings, runtime), runtime, head_start)}
        if runtime.graphs:  # on a CPU the engine is itself the tuned eager step
            eager = replace(runtime, compile=False, graphs=False)
            baselines["tuned-eager"] = Contender(contenders.engine(data, settings, eager), runtime)
    ours = Contender(contenders.engine(data, settings, runtime), runtime)

    everyone = [ours, *baselines.values()]
    for contender in everyone:
        contender.start()
    for _ in range(TURNS):
        for contender in everyone:
            contender.take_turn(seconds)
    return [
        {
            "case": case,
            "baseline": name,
            "ratio": round(statistics.median(ours.speeds) / statistics.median(baseline.speeds), 2),
            **ours.summary(),
            **baseline.summary("baseline_"),
        }
        for name, baseline in baselines.items()
    ]


def measure_steps(runtime: Runtime, root: Path, seconds: float = 1.0) -> Iterator[dict[str, Any]]:
    """Every comparison that suits this device, with two random operations and Cutout."""
    if runtime.device.type == "cuda":
        backbones, batch = ["wrn28_2", "cnn13"], 512
    else:
        backbones, batch = ["wrn28_2", "small_cnn"], 128
    cases = {
        f"{name}, batch {batch}": recipe("supervised", "short", backbone=name, batch_size=batch) for name in backbones
    }
    if runtime.device.type == "cuda" and importlib.util.find_spec("semilearn"):
        cases["wrn28_2, FixMatch step of 64 + 2 x 448"] = recipe("fixmatch", "paper")
    for case, settings in cases.items():
        yield from compare(case, settings, runtime, root, seconds)
        gc.collect()
