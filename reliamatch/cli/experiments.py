"""The commands that reproduce the paper."""

from pathlib import Path
from typing import Annotated

import typer

from reliamatch.errors import ReliaMatchError
from reliamatch.experiments import LOCAL

SHIPPED = Path("paper_results")
Out = Annotated[Path, typer.Option(help="The folder of your own runs.")]
Shipped = Annotated[Path, typer.Option(help="The folder of the shipped results.")]
Replace = Annotated[bool, typer.Option("--replace", help="Replace a record of the same settings that is there.")]
Assignments = Annotated[list[str] | None, typer.Option("--parameter", "-p", metavar="NAME=VALUE", help="Repeatable.")]


def queue(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            help="Notebooks by name, such as table1 or ablation, or report for all that the reproduction report "
            "needs. Default: the paper's six."
        ),
    ] = None,
    budget: Annotated[
        str, typer.Option(help="paper, short, cpu, demo or frozen. auto is paper on a GPU, else cpu.")
    ] = "auto",
    seeds: Annotated[int | None, typer.Option(help="How many. Default: 5, or 3 at the cpu budget.")] = None,
    datasets: Annotated[
        str, typer.Option(help="Names, folders or .npz files, with commas. Default: each target's own.")
    ] = "",
    methods: Annotated[
        str, typer.Option(help="Ids or FILE.py:CLASS with commas, or all. Their controls are added.")
    ] = "",
    settings: Annotated[str, typer.Option(help="Changes to every method, such as 'images=2000000, rounds=3'.")] = "",
    method: Annotated[str, typer.Option(help="The method that the ablation target changes.")] = "reliamatch",
    changes: Annotated[str, typer.Option(help="Ablations, parted by semicolons: 'tau0=0.9; alpha=0.5'.")] = "",
    confidence_control: Annotated[bool, typer.Option(help="Add the confidence-only control to ablations.")] = True,
    score: Annotated[str, typer.Option(help="With validation, no run evaluates the test set.")] = "test",
    tuned: Annotated[bool, typer.Option("--tuned", help="Give each method the winner of `make tune`.")] = False,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Write logs into the folder logs of OUT.")] = False,
    data: Annotated[Path, typer.Option(help="The folder of the data sets.")] = Path("data"),
    out: Out = LOCAL,
    shipped: Annotated[bool, typer.Option("--shipped", help="Count the shipped records as done.")] = False,
    devices: Annotated[str, typer.Option(help="Such as cuda:0,cuda:1. Default: every GPU, else the CPU.")] = "",
    workers: Annotated[int, typer.Option(help="Runs at once on each device.")] = 1,
    time_limit: Annotated[str | None, typer.Option(help="Such as 9m or 2h. Then it checkpoints and exits.")] = None,
    compile: Annotated[bool, typer.Option(help="Compile the network on CUDA.")] = True,
    probe: Annotated[bool, typer.Option(help="Time a few steps where no record tells a run's cost.")] = True,
    only_list: Annotated[bool, typer.Option("--list", help="List what is done and missing. Train nothing.")] = False,
    slurm: Annotated[str, typer.Option(metavar="PARTITION", help="Submit to this Slurm partition, and return.")] = "",
    slurm_minutes: Annotated[int, typer.Option(min=1, help="A job's time limit. Then it is requeued.")] = 240,
    slurm_gpus: Annotated[int, typer.Option(min=0, max=1, help="For each job.")] = 1,
    sbatch: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Such as mem=8G. Repeatable.")] = None,
) -> None:
    """Train the missing runs of tables and figures, on every local GPU or through Slurm."""
    if slurm and slurm_gpus and budget == "auto":  # a login node has no GPU to go by
        budget = "paper"
    given = dict(locals())
    from reliamatch.experiments.parameters import Parameters
    from reliamatch.experiments.queue import Queue
    from reliamatch.experiments.targets import runs

    asked = Parameters(**{name: value for name, value in given.items() if name in Parameters.model_fields})
    if asked.changes and "ablation" not in (targets or ()):
        raise ReliaMatchError("--changes belongs to the ablation target. To change every method, use --settings.")
    pending = Queue(runs(targets or (), asked), asked)
    if slurm and not only_list:
        from reliamatch.experiments.slurm import submit

        jobs = submit(pending, slurm, slurm_minutes, slurm_gpus, _assigned(sbatch))
        print(f"Submitted {len(jobs)} jobs at the {asked.chosen_budget} budget. Their logs go to {out / 'slurm'}.")
        return
    print(pending.plan(None if only_list else 40, probe), flush=True)
    if not only_list:
        pending.train()
        pending.check()


def notebook(
    names: Annotated[list[str], typer.Argument(help="Targets, such as table1, or `paper` for all of the paper's.")],
    parameters: Assignments = None,
) -> None:
    """Execute notebooks through papermill. This is what the make targets do."""
    from reliamatch.experiments.notebooks import execute_all

    execute_all(names, _assigned(parameters))


def demo(parameters: Assignments = None) -> None:
    """Run the Table 1 notebook on scikit-learn's digits: no download and no GPU."""
    notebook(["table1"], ["BUDGET=demo", *(parameters or ())])


def lab() -> None:
    """Open JupyterLab in this folder."""
    from jupyterlab.labapp import LabApp

    LabApp.launch_instance(["--FileContentsManager.preferred_dir=notebooks"] if Path("notebooks").is_dir() else [])


def merge(
    source: Annotated[Path, typer.Argument(help="A results folder copied from another machine.")],
    out: Out = LOCAL,
    replace: Replace = False,
) -> None:
    """Take in the records and checkpoints of another results folder."""
    from reliamatch.experiments.merge import merge_checkpoints, merge_records, summary

    print(summary(merge_records(source, out, replace) + merge_checkpoints(source, out)))


def publish(
    out: Out = LOCAL,
    results: Shipped = SHIPPED,
    budget: Annotated[str, typer.Option(help="Only this budget's runs.")] = "",
    replace: Replace = False,
) -> None:
    """Add your finished runs to the shipped results, and redraw them."""
    from reliamatch.experiments.merge import summary
    from reliamatch.experiments.publish import publish

    print(summary(publish(out, results, budget or None, replace)))


def tables(results: Shipped = SHIPPED) -> None:
    """Execute the notebooks on the shipped records, to redraw every table and figure. It needs no GPU or data."""
    from reliamatch.experiments.publish import redraw

    changed = redraw(results)
    print("\n".join(f"changed {path}" for path in changed) or f"{results} is up to date.")


def _assigned(parameters: list[str] | None) -> dict[str, str]:
    for text in parameters or ():
        if "=" not in text:
            raise ReliaMatchError(f"{text!r} should be NAME=VALUE.")
    return dict(text.split("=", 1) for text in parameters or ())


COMMANDS = [demo, lab, notebook, queue, merge, publish, tables]
