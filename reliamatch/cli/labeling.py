"""The commands before and after `fit`: label images, and export the model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from reliamatch.cli.photos import (
    Cache,
    Device,
    Exclude,
    FileColumn,
    FolderLabels,
    LabelColumn,
    Labels,
    Photos,
    Unlabeled,
    _say,
)
from reliamatch.photos import BACKBONE


def label(
    photos: Photos,
    labels: Labels = None,
    out: Annotated[
        Path | None,
        Option(metavar="CSV", help="Where labels are saved. Default: PHOTOS-labels.csv, beside the folder."),
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1. Default: any free one.", show_default=False)] = 0,
    browser: Annotated[bool, Option(help="Whether to open the page in your browser.")] = True,
    backbone: Annotated[str, Option(help="As for `fit`, which then reuses the features.")] = BACKBONE,
    image_size: Annotated[int | None, Option(help="As for `fit`.")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    device: Device = None,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    unlabeled: Unlabeled = None,
    folder_labels: FolderLabels = None,
    exclude: Exclude = None,
    cache: Cache = None,
) -> None:
    """Label the images that teach the model most, in your browser."""
    options: dict[str, Any] = locals() | {"exclude": exclude or ()}
    from reliamatch.photos.labeling.collection import open_collection
    from reliamatch.photos.labeling.server import Server
    from reliamatch.photos.labeling.session import Session

    server = Server(options.pop("port"))
    del options["browser"], options["seed"]
    session = Session(collection := open_collection(**options), seed)

    def announce() -> None:
        _say("\n".join([*collection.notes, f"Labels are saved to {collection.file.path}. Ctrl+C stops the server."]))
        print(f"Open {server.url}", flush=True)
        if browser:
            server.open_browser()

    server.run(session, announce)
    progress = session.progress()
    _say(f"\n{progress['labeled']:,} of {progress['images']:,} images are labeled. To train:\n{progress['command']}")


def export(
    result: Annotated[Path, Argument(metavar="RESULT", help="The folder that `fit` wrote.")],
    out: Annotated[Path | None, Option(metavar="ONNX", help="Default: RESULT.onnx, beside the folder.")] = None,
) -> None:
    """Write a model from `fit` as one ONNX file, which needs no torch."""
    from reliamatch.photos import onnx_export

    path = onnx_export.export(result, out)
    _say(f"Model: {path} ({path.stat().st_size / 10**6:,.1f} MB), checked in onnxruntime.")
