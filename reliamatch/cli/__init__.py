"""The `reliamatch` command. It only parses arguments, and imports torch only once a command needs it."""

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


def main() -> None:
    try:
        app(prog_name="reliamatch")
    except ReliaMatchError as error:
        sys.exit(f"error: {error}")
