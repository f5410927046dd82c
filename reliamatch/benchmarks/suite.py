"""Runs the engine's benchmarks and keeps their CSV files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from reliamatch.benchmarks.contenders import cores
from reliamatch.benchmarks.costs import measure_costs
from reliamatch.benchmarks.steps import measure_steps
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import write_atomically
from reliamatch.experiments import provenance


def benchmark(out: Path, data: Path, runtime: Runtime, seconds: float) -> None:
    """Write benchmarks.csv for this device and, on a CPU, costs.csv."""
    save_rows(out / "benchmarks.csv", measure_steps(runtime, data, seconds), runtime)
    if runtime.device.type == "cpu":
        save_rows(out / "costs.csv", measure_costs(), runtime)


def save_rows(path: Path, rows: Iterable[dict[str, Any]], runtime: Runtime) -> None:
    """Save each row as it comes. It replaces an earlier one of the same case, device and baseline."""
    machine = {"processor": provenance.processor(), "cores": cores(), "torch": torch.__version__}
    for row in rows:
        print(", ".join(f"{name}: {value}" for name, value in row.items() if value is not None), flush=True)
        row = {"case": row["case"], "device": runtime.name} | row | machine | {"commit": provenance.commit()}
        earlier = [pd.read_csv(path, dtype=str)] if path.exists() else []
        table = pd.concat([*earlier, pd.DataFrame([row], dtype=object)])
        identity = [name for name in ("case", "device", "baseline") if name in row]
        write_atomically(path, table.drop_duplicates(identity, keep="last").to_csv(index=False))
    print(f"Saved {path}")
