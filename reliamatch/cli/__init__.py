"""The `reliamatch` command. It only parses arguments, and imports torch only once a command needs it."""

import gc
import os
import sys

import typer

from reliamatch.cli import experiments, labeling, photos, speed
from reliamatch.errors import ReliaMatchError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def describe() -> None:
    """Semi-supervised image classification with ReliaMatch: reproduce the paper, or train on your own images."""


for command in labeling.label, *photos.COMMANDS, labeling.export, *experiments.COMMANDS, speed.benchmark:
    app.command()(command)  # type: ignore[type-var]


# An idle thread of torch or NumPy spins for milliseconds before it sleeps. Beside another command, it then holds the
# core that its partner is waiting for, at every small operation. Both libraries read these as they load.
BRIEF_SPINNING = {"GOMP_SPINCOUNT": "1000", "OPENBLAS_THREAD_TIMEOUT": "16"}


def main() -> None:
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.update(BRIEF_SPINNING | os.environ)
    gc.set_threshold(100_000)  # by default, the collector goes through torch's million objects again and again
    try:
        app(prog_name="reliamatch")
    except ReliaMatchError as error:
        sys.exit(f"error: {error}")
