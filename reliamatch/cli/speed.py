"""The command that times the engine."""

from pathlib import Path
from typing import Annotated

import typer

from reliamatch.experiments import LOCAL


def benchmark(
    data: Annotated[Path, typer.Option(help="The folder of the data sets.")] = Path("data"),
    out: Annotated[Path, typer.Option(help="Where the CSV files go.")] = LOCAL,
    device: Annotated[str | None, typer.Option(help="Default: a GPU if there is one.")] = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="The length of each contender's five turns.")] = 2.0,
) -> None:
    """Time training steps on CIFAR-10 against the usual pipelines. Run it on an idle machine."""
    from reliamatch.benchmarks import suite
    from reliamatch.engine.runtime import Runtime

    suite.benchmark(out, data, Runtime.detect(device), seconds)
