"""About how long a run will take here: from finished runs on the same hardware, else from a few timed steps."""

import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from reliamatch.config import Settings
from reliamatch.data.catalog import DATASETS
from reliamatch.data.training import TrainingData
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.trainer import Trainer
from reliamatch.errors import ReliaMatchError
from reliamatch.experiments import provenance
from reliamatch.experiments.records import Record
from reliamatch.method import Method

PROBE_SECONDS = 0.5
PROBE_OVERHEAD = 1.15  # validation and selection, which a probe leaves out


class Costs:
    def __init__(self, records: Iterable[Record], runtime: Runtime, probe: bool = True) -> None:
        self.runtime, self.probe = runtime, probe
        here: dict[str, object] = {"device": runtime.name}
        if runtime.device.type != "cuda":
            here |= {"processor": provenance.processor(), "threads": torch.get_num_threads()}
            here |= {"half_precision": runtime.half_precision}
        self.timed = [
            record
            for record in records
            if not record.shared_device and record.environment.model_dump(include=set(here)) == here
        ]
        self.probed: dict[tuple[str, int], float | None] = {}

    def seconds(self, settings: Settings) -> float | None:
        """For a whole run, compiling apart. None if there is nothing to go by."""
        if recorded := estimate(settings, self.timed):
            return recorded
        shape = _shape(settings)
        if self.probe and not settings.features and shape not in self.probed:
            self.probed[shape] = _probe(settings, self.runtime)
        pace = self.probed.get(shape)
        return pace and settings.images * pace


def estimate(settings: Settings, timed: Sequence[Record]) -> float | None:
    """A run's seconds at the pace of these records of its network, and of its method if any are."""
    alike = [record for record in timed if _shape(record.settings) == _shape(settings)]
    alike = [record for record in alike if record.settings.method == settings.method] or alike
    paces = [training_seconds(record) / record.images_trained for record in alike]
    return settings.images * statistics.median(paces) if paces else None


def training_seconds(record: Record) -> float:
    """Without compiling, which only a process's first run pays for."""
    return record.seconds - record.seconds_by_activity.get("compiling", 0)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def _shape(settings: Settings) -> tuple[str, int]:
    """The network, and the side of its images."""
    return settings.backbone, settings.image_size or getattr(DATASETS.get(settings.dataset), "side", 0)


def _probe(settings: Settings, runtime: Runtime) -> float | None:
    """Seconds for each image in uncompiled supervised steps on blank images, so nothing has to be downloaded."""
    (_, side), count = _shape(settings), 256
    images = torch.zeros(count, 1 if side == 8 else 3, side, side, dtype=torch.uint8)
    data = TrainingData(images, torch.arange(count) % 2, ("even", "odd"))
    batch = settings.batch_size if runtime.device.type == "cuda" else min(settings.batch_size, 128)
    try:
        plain = settings.replace(batch_size=batch, images=batch * 10_000, labeled_share=0, pretrained=False)
        trainer = Trainer(data, plain, Method, replace(runtime, compile=False))
        blocks = trainer.bare_steps(pause_every=8 if side == 8 or runtime.graphs else 2)
        next(blocks)  # a warm-up
        return PROBE_OVERHEAD / images_per_second(blocks, runtime, PROBE_SECONDS)
    except (ReliaMatchError, RuntimeError):  # the run itself will say what is wrong
        return None


def images_per_second(blocks: Iterator[int], runtime: Runtime, seconds: float) -> float:
    """Advance through blocks of training steps, each given as its number of images, for about `seconds`."""
    runtime.synchronize()
    images, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        images += next(blocks)
    runtime.synchronize()
    return images / (time.perf_counter() - began)
