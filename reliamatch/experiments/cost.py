"""About how long a run will take here: from finished runs on the same hardware, else from a few timed steps."""

import statistics
import time
from collections.abc import Iterable
from dataclasses import replace

import torch

from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.batches import LabeledSet
from reliamatch.engine.trainer import Span, Trainer
from reliamatch.errors import ReliaMatchError
from reliamatch.experiments import provenance
from reliamatch.experiments.records import Record
from reliamatch.method import Method
from reliamatch.runtime import Runtime

PROBE_SECONDS = 0.5
PROBE_OVERHEAD = 1.15  # validation and selection, which a probe leaves out


class Costs:
    def __init__(self, records: Iterable[Record], runtime: Runtime, probe: bool = True) -> None:
        self.runtime, self.probe = runtime, probe
        here = runtime.name, provenance.processor(), torch.get_num_threads()
        compared = 1 if runtime.device.type == "cuda" else 3
        self.timed = [
            record
            for record in records
            if not record.shared_device
            and (record.environment.device, record.environment.processor, record.environment.threads)[:compared]
            == here[:compared]
        ]
        self.probed: dict[tuple[str, int], float | None] = {}

    def seconds(self, settings: Settings) -> float | None:
        """For a whole run, compiling apart. None if there is nothing to go by."""
        shape = settings.backbone, _side(settings)
        alike = [record for record in self.timed if (record.settings.backbone, _side(record.settings)) == shape]
        alike = [record for record in alike if record.settings.method == settings.method] or alike
        if alike:
            return settings.images * statistics.median(training_seconds(r) / r.images_trained for r in alike)
        if self.probe and shape not in self.probed:
            self.probed[shape] = _probe(settings, self.runtime)
        pace = self.probed.get(shape)
        return pace and settings.images * pace


def training_seconds(record: Record) -> float:
    """Without compiling, which only a process's first run pays for."""
    return record.seconds - record.seconds_by_activity.get("compiling", 0)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def _side(settings: Settings) -> int:
    return 8 if settings.dataset == "digits" else 32


def _probe(settings: Settings, runtime: Runtime) -> float | None:
    """Seconds for each image in uncompiled supervised steps on blank images, so nothing has to be downloaded."""
    side, count = _side(settings), 2048
    images = torch.zeros(count, 1 if side == 8 else 3, side, side, dtype=torch.uint8)
    data = TrainingData(images, torch.arange(count) % 2, ("even", "odd"))
    batch = settings.batch_size if runtime.device.type == "cuda" else min(settings.batch_size, 128)
    labeled, steps = LabeledSet.of(data), range(10_000)
    try:
        plain = settings.replace(batch_size=batch, images=batch * len(steps), labeled_share=0, pretrained=False)
        trainer = Trainer(data, plain, Method, replace(runtime, compile=False))
        trainer.build(labeled)
        marks = []
        for _ in trainer.train(labeled, Span(steps, steps), pause_every=8 if side == 8 or runtime.graphs else 2):
            runtime.synchronize()
            marks.append((time.perf_counter(), trainer.step * batch))
            if marks[-1][0] - marks[0][0] > PROBE_SECONDS:  # the first block is a warm-up
                break
    except (ReliaMatchError, RuntimeError):  # the run itself will say what is wrong
        return None
    return PROBE_OVERHEAD * (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])
