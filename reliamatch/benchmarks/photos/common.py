"""Where the benchmarks keep their images, and how their results are saved."""

from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
import typer

from reliamatch import photos
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import write_atomically
from reliamatch.experiments.provenance import commit, processor

Data = Annotated[Path, typer.Option(help="For the downloads, the sampled images and their features.")]
DATA, OUT = Path("data"), Path("paper_results/photos")


def record(path: Path, rows: list[dict[str, Any]], replacing: str | None = None) -> pd.DataFrame:
    """Save the rows with their provenance. With `replacing`, earlier rows that differ in those columns stay."""
    where = {"backbone": photos.BACKBONE, "processor": processor(), "threads": torch.get_num_threads()}
    table = pd.DataFrame(rows).assign(**where, bfloat16=Runtime.detect("cpu").half_precision, commit=commit())
    if replacing and path.exists():
        earlier = pd.read_csv(path, dtype={"commit": str})
        old, new = (pd.MultiIndex.from_frame(frame[replacing.split()]) for frame in (earlier, table))
        table = pd.concat([earlier[~old.isin(new)], table])
    write_atomically(path, table.round(3).to_csv(index=False))
    return table
