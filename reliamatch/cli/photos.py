"""Commands for a user's own images."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reliamatch import photos as api

Photos = Annotated[Path, Argument(metavar="PHOTOS", help="A folder of images. It is only read.")]
Labels = Annotated[
    Path | None,
    Option(metavar="TABLE", help="Files and their labels: CSV, Excel, JSON, or a corrected predictions.csv."),
]
FileColumn = Annotated[str | None, Option(help="The table's column of file names, if it is not found.")]
LabelColumn = Annotated[str | None, Option(help="The table's column of labels, if it is not found.")]
Unlabeled = Annotated[str | None, Option(metavar="TEXT", help="What the table has for no label, such as NA.")]
FolderLabels = Annotated[
    bool | None,
    Option(
        "--folder-labels/--no-folder-labels",
        help="Whether subfolders are classes beside a table. Default: if the table has their names.",
    ),
]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Leave out such files or folders, as in '*_mask.png'. May be repeated."),
]
Probabilities = Annotated[bool, Option("--probabilities", help="Add a column for each class's probability.")]
Stored = Annotated[Path, Argument(metavar="RESULT", help="The folder that `fit` wrote.")]
Cache = Annotated[Path | None, Option(help="Where features are kept. Default: RELIAMATCH_CACHE, or your cache folder.")]
Device = Annotated[str | None, Option(help="cpu, cuda or mps. Default: the fastest.")]


def _say(summary: object) -> None:
    """A console that cannot show a class's name gets its escape codes."""
    encoding = sys.stdout.encoding or "utf-8"
    print(str(summary).encode(encoding, "backslashreplace").decode(encoding))


def check(
    photos: Photos,
    labels: Labels = None,
    everything: Annotated[bool, Option("--all", help="List every finding, not 20 of each kind.")] = False,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    unlabeled: Unlabeled = None,
    folder_labels: FolderLabels = None,
    exclude: Exclude = None,
    cache: Cache = None,
) -> None:
    """List a folder's classes and any problems with its files."""
    inventory = api.check(
        photos,
        labels,
        file_column=file_column,
        label_column=label_column,
        unlabeled=unlabeled,
        folder_labels=folder_labels,
        exclude=exclude or (),
        cache=cache,
    )
    _say(inventory.summary(None) if everything else inventory)
    inventory.require_classes()


def fit(
    photos: Photos,
    out: Annotated[Path, Option(metavar="RESULT", help="A new folder, or an earlier result to replace.")],
    labels: Labels = None,
    precision: Annotated[float, Option(help="The share of the accepted labels that must be right.")] = api.PRECISION,
    model: Annotated[str, Option(help="labels, pool or finetuned. auto: the one expected to be better.")] = "auto",
    group_column: Annotated[str | None, Option(help="The table's column that names each part, site or burst.")] = None,
    group_pattern: Annotated[
        str | None, Option(metavar="REGEX", help="Or what names it in an image's path, as in 'part-(\\d+)'.")
    ] = None,
    probabilities: Probabilities = False,
    backbone: Annotated[str, Option(help="A pretrained timm model, or a folder that holds one.")] = api.BACKBONE,
    image_size: Annotated[int | None, Option(help="In pixels. Default: the backbone's, at most 224.")] = None,
    finetune: Annotated[bool, Option("--finetune", help="Also train the last layers. Slow without a GPU.")] = False,
    steps: Annotated[int, Option(help="Steps of fine-tuning, 16 images each.")] = api.FINETUNE_STEPS,
    flip: Annotated[bool, Option(help="Whether fine-tuning may mirror images.")] = True,
    colour: Annotated[
        bool,
        Option("--colour/--no-colour", "--color/--no-color", help="No effect: colours are never changed.", hidden=True),
    ] = True,
    seed: int = 0,
    device: Device = None,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    unlabeled: Unlabeled = None,
    folder_labels: FolderLabels = None,
    exclude: Exclude = None,
    cache: Cache = None,
) -> None:
    """Train on your own partly labeled images."""
    exclude = exclude or []
    result = api.fit(**locals())
    _say(f"{result.inventory}\n\n{result}")


def predict(
    result: Stored,
    photos: Annotated[Path, Argument(metavar="PHOTOS", help="A folder of images, or one image.")],
    out: Annotated[Path, Option(metavar="CSV", help="Where to write the predictions.")],
    copy_to: Annotated[
        Path | None, Option(metavar="FOLDER", help="Also copy the images here, into a folder for each class.")
    ] = None,
    probabilities: Probabilities = False,
    device: Device = None,
    exclude: Exclude = None,
    cache: Cache = None,
) -> None:
    """Label new images with a model from `fit`."""
    from reliamatch.photos.commands import count_statuses

    predictions = api.predict(
        result,
        photos,
        out=out,
        copy_to=copy_to,
        probabilities=probabilities,
        device=device,
        exclude=exclude or (),
        cache=cache,
    )
    _say(f"{count_statuses(predictions)}\nPredictions: {out}" + (f"\nCopies: {copy_to}" if copy_to else ""))


def evaluate(
    result: Stored,
    photos: Annotated[Path, Argument(metavar="LABELED_PHOTOS", help="Labeled images that `fit` has not seen.")],
    labels: Labels = None,
    device: Device = None,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    unlabeled: Unlabeled = None,
    folder_labels: FolderLabels = None,
    exclude: Exclude = None,
    cache: Cache = None,
) -> None:
    """Score a model from `fit` on labels that it has not seen."""
    exclude = exclude or []
    _say(api.evaluate(**locals()))


COMMANDS = [check, fit, predict, evaluate]
