"""One benchmark run, from settings to a record. Only this file sees the test set and the pool's true labels."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import torch

from reliamatch.baselines.all_labels import AllLabels
from reliamatch.config import ALGORITHM_VERSION, Settings
from reliamatch.data.benchmarks import Benchmark, load_benchmark
from reliamatch.data.catalog import DATASETS, read_dataset
from reliamatch.data.training import UNLABELED
from reliamatch.engine.classifier import load_model
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import locked, remove, save_tree
from reliamatch.engine.supervisor import Progress
from reliamatch.errors import ReliaMatchError, check_name
from reliamatch.experiments import frozen, provenance
from reliamatch.experiments.records import (
    CurvePoint,
    Environment,
    Record,
    RoundRecord,
    Stage,
    intact_record,
    record_path,
    run_name,
)
from reliamatch.filters import Filter, Selection
from reliamatch.loop import Loop
from reliamatch.recipes import with_own_code

SPLIT_FORMAT = "reliamatch-split", 1


def run(
    settings: Settings,
    out: str | Path = "runs",
    *,
    data: str | Path | Benchmark = "data",
    filters: Sequence[Filter] = (),
    runtime: Runtime | None = None,
    time_limit: float | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    test: bool = True,
    shared_device: bool = False,
) -> Record:
    """Train, or resume, or return the record that `out` already has for exactly these settings and data.

    `data` is the folder of the data sets, or a loaded benchmark. For tuning, pass `test=False`.
    """
    settings, out = with_own_code(settings, filters), Path(out)
    benchmark = data if isinstance(data, Benchmark) else benchmark_for(settings, data, runtime)
    run_id = settings.run_id(benchmark.fingerprint)
    path, folder = record_path(out, settings, run_id), out / settings.budget
    with locked(folder / "checkpoints" / f"{run_id}.lock"):  # a second process waits here, then finds the record
        if (found := intact_record(path)) and found.is_current:
            if test and found.test_error is None:
                with suppress(ReliaMatchError):  # without its model, it is trained again
                    found.test_error = load_model(model_path(out, settings, run_id), runtime).error(*benchmark.test)
                    found.save(out)
            if found.test_error is not None or not test:
                return found
        visible = benchmark.data
        if settings.method == AllLabels.id:  # the one method that is given every label, to show the floor
            visible = replace(visible, labels=benchmark.true_labels.clamp(min=UNLABELED))
        loop = Loop(
            visible,
            settings,
            filters=filters,
            runtime=runtime,
            checkpoints=folder / "checkpoints",
            time_limit=time_limit,
            on_progress=on_progress,
        )
        model = loop.finish()
        model.save(model_path(out, settings, run_id))
        save_tree(folder / "splits" / f"{benchmark.fingerprint}.safetensors", benchmark.split, *SPLIT_FORMAT)
        record = _describe(loop, benchmark, run_id, model.error(*benchmark.test) if test else None)
        record.shared_device = shared_device
        record.save(out)
        if loop.supervisor.checkpoint:
            remove(loop.supervisor.checkpoint)
        return record


def benchmark_for(settings: Settings, root: str | Path, runtime: Runtime | None = None) -> Benchmark:
    name, root, side = check_name("data set", settings.dataset, DATASETS), Path(root).resolve(), settings.image_size
    if settings.data_digest != DATASETS[name].digest:
        raise ReliaMatchError(f"The data set {name} has changed since these settings were made. Make them again.")
    if settings.features:
        parts = frozen.features(name, settings.features, root, side, runtime or Runtime.detect())
    else:
        parts = read_dataset(name, root, side)
    return load_benchmark(
        name, settings.labels, settings.seed, root, settings.pool_imbalance, settings.pool_unknown, parts
    )


def model_path(out: str | Path, settings: Settings, run_id: str) -> Path:
    return Path(out) / settings.budget / "models" / f"{run_name(settings, run_id)}.safetensors"


def stages(selection: Selection, benchmark: Benchmark) -> list[Stage]:
    """What each filter kept, by class, and how much of it is right."""
    truth = benchmark.true_labels[selection.ids]

    def count(mask: torch.Tensor) -> list[int]:
        return selection.labels[mask].bincount(minlength=len(benchmark.data.classes)).tolist()

    right, unchecked = selection.labels == truth, truth == UNLABELED
    return [
        Stage(name=name, kept=count(kept), correct=count(kept & right), unchecked=int((kept & unchecked).sum()))
        for name, kept in selection.kept.items()
    ]


def _describe(loop: Loop, benchmark: Benchmark, run_id: str, test_error: float | None) -> Record:
    history, runtime, step = loop.history, loop.trainer.runtime, loop.trainer.take_step
    rounds = [
        RoundRecord(
            number=past.number,
            labeled=past.labeled,
            images_trained=past.images_trained,
            validation_error=past.validation_error,  # type: ignore[arg-type]
            thresholds=past.selection.thresholds if past.selection else {},
            stages=stages(past.selection, benchmark) if past.selection else [],
            aligned=bool(past.selection and past.selection.aligned),
        )
        for past in history.rounds
    ]
    return Record(
        id=run_id,
        algorithm=ALGORITHM_VERSION,
        fingerprint=benchmark.fingerprint,
        settings=loop.settings,
        classes=list(benchmark.data.classes),
        test_error=test_error,
        validation_error=rounds[history.best_round - 1].validation_error,
        best_round=history.best_round,
        stopped=str(history.stopped),
        images_trained=rounds[-1].images_trained,
        seconds=round(sum(history.seconds.values()), 2),
        seconds_by_activity={name: round(seconds, 2) for name, seconds in history.seconds.items()},
        peak_memory_mib=provenance.peak_memory_mib(runtime),
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        environment=Environment(
            device=runtime.name,
            processor=provenance.processor(),
            threads=torch.get_num_threads(),
            half_precision=runtime.half_precision,
            compiled=step.compiled,
            graph_replayed=step.graph is not None,
            versions=provenance.versions(),
            commit=provenance.commit(),
        ),
        rounds=rounds,
        curve=[
            CurvePoint(**point | {"seconds": round(point["seconds"], 2), "loss": round(point["loss"], 5)})
            for point in history.curve
        ],
    )
