"""Trials that choose settings. They are scored on validation data, and never evaluate the test set."""

import json
import tempfile
from pathlib import Path

import pandas as pd

from reliamatch.config import Settings
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import locked, write_atomically
from reliamatch.experiments.run import run


def trial(
    settings: Settings, log: Path, data: str | Path = "data", runtime: Runtime | None = None, name: str = ""
) -> float:
    """Train, add a row to the CSV file `log`, and return the validation error.

    The row's `settings` holds every difference from the defaults, so `Settings(**json.loads(...))` repeats the trial.
    """
    with tempfile.TemporaryDirectory() as scratch:
        record = run(settings, scratch, data=data, runtime=runtime, test=False)
    row = {
        "trial": name,
        **settings.model_dump(include={"dataset", "backbone", "method", "budget", "seed"}),
        "validation_error": record.validation_error,
        "images_trained": record.images_trained,
        **record.environment.model_dump(include={"device", "half_precision", "compiled", "graph_replayed", "commit"}),
        "by_round": " ".join(f"{past.validation_error:.1f}" for past in record.rounds),
        "settings": json.dumps(settings.model_dump(exclude_defaults=True), separators=(",", ":")),
    }
    with locked(log.with_suffix(".lock")):
        earlier = log.read_text(encoding="utf-8") if log.exists() else ""
        write_atomically(log, earlier + pd.DataFrame([row]).to_csv(index=False, header=not earlier))
    return record.validation_error
