"""The commands that reproduce the paper."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from reliamatch.errors import ReliaMatchError

LOCAL = Path("paper_results/local")
Out = Annotated[Path, typer.Option(help="The folder of your own runs.")]
Assignments = Annotated[list[str] | None, typer.Option("--parameter", "-p", metavar="NAME=VALUE", help="Repeatable.")]


def queue(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            help="table1, table2, table3, cifar100, figure5, curves, compute, ablation. Default: the paper."
        ),
    ] = None,
    budget: Annotated[str, typer.Option(help="paper, short, cpu or demo. auto is paper on a GPU, else cpu.")] = "auto",
    seeds: Annotated[int, typer.Option(help="How many.")] = 5,
    datasets: Annotated[str, typer.Option(help="Such as cifar10,svhn. Default: each target's own.")] = "",
    methods: Annotated[str, typer.Option(help="Ids with commas, or all. Their controls are added.")] = "",
    settings: Annotated[str, typer.Option(help="Changes to every run, such as 'images=2000000, rounds=3'.")] = "",
    method: Annotated[str, typer.Option(help="The method that the ablation target changes.")] = "reliamatch",
    changes: Annotated[str, typer.Option(help="Ablations, parted by semicolons: 'tau0=0.9; alpha=0.5'.")] = "",
    confidence_control: Annotated[bool, typer.Option(help="Add the confidence-only control to ablations.")] = True,
    data: Annotated[Path, typer.Option(help="The folder of the data sets.")] = Path("data"),
    out: Out = LOCAL,
    shipped: Annotated[bool, typer.Option("--shipped", help="Count the shipped records as done.")] = False,
    devices: Annotated[str, typer.Option(help="Such as cuda:0,cuda:1. Default: every GPU, else the CPU.")] = "",
    workers: Annotated[int, typer.Option(help="Runs at once on each device.")] = 1,
    time_limit: Annotated[str | None, typer.Option(help="Such as 9m or 2h. Then it checkpoints and exits.")] = None,
    compile: Annotated[bool, typer.Option(help="Compile the network on CUDA.")] = True,
    probe: Annotated[bool, typer.Option(help="Time a few steps where no record tells a run's cost.")] = True,
    only_list: Annotated[bool, typer.Option("--list", help="List what is done and missing. Train nothing.")] = False,
) -> None:
    """Train the missing runs of tables and figures, on every local GPU."""
    given = dict(locals())
    _quiet_progress_in_logs()
    from reliamatch.experiments.parameters import Parameters
    from reliamatch.experiments.queue import Queue
    from reliamatch.experiments.targets import runs

    asked = Parameters(**{name: value for name, value in given.items() if name in Parameters.model_fields})
    if asked.changes and "ablation" not in (targets or ()):
        raise ReliaMatchError("--changes belongs to the ablation target. To change every run, use --settings.")
    pending = Queue(runs(targets or (), asked), asked)
    print(pending.plan(None if only_list else 40, probe), flush=True)
    if not only_list:
        pending.train()
        pending.check()


def notebook(
    names: Annotated[list[str], typer.Argument(help="Targets, such as table1, or `paper` for all of the paper's.")],
    parameters: Assignments = None,
) -> None:
    """Execute notebooks through papermill. This is what the make targets do."""
    _quiet_progress_in_logs()
    from reliamatch.experiments.notebooks import execute_all

    execute_all(names, _assigned(parameters))


def demo(parameters: Assignments = None) -> None:
    """Run the Table 1 notebook on scikit-learn's digits: no download and no GPU."""
    notebook(["table1"], ["BUDGET=demo", *(parameters or ())])


def merge(
    source: Annotated[Path, typer.Argument(help="A results folder copied from another machine.")],
    out: Out = LOCAL,
    replace: Annotated[bool, typer.Option("--replace", help="Its records replace yours of the same settings.")] = False,
) -> None:
    """Take in the records and checkpoints of another results folder."""
    from reliamatch.experiments.merge import merge_checkpoints, merge_records, summary

    print(summary(merge_records(source, out, replace) + merge_checkpoints(source, out)))


def _assigned(parameters: list[str] | None) -> dict[str, str]:
    for text in parameters or ():
        if "=" not in text:
            raise ReliaMatchError(f"The parameter {text!r} should be NAME=VALUE, such as SEEDS=1.")
    return dict(text.split("=", 1) for text in parameters or ())


def _quiet_progress_in_logs() -> None:
    if not sys.stdout.isatty():
        os.environ.setdefault("TQDM_MININTERVAL", "15")


COMMANDS = [demo, notebook, queue, merge]
