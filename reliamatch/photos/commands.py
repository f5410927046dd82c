"""`check`, `fit` and `predict`. The command line passes its arguments straight to these."""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import reliamatch
from reliamatch.config import Settings
from reliamatch.data.training import UNLABELED
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import load_tree, save_tree, write_atomically
from reliamatch.errors import ReliaMatchError
from reliamatch.photos import BACKBONE, FINETUNE_STEPS, results
from reliamatch.photos.estimate import HeldOut
from reliamatch.photos.finetuning import train_whole
from reliamatch.photos.folders import list_folder
from reliamatch.photos.inventory import Inventory, printable
from reliamatch.photos.network import get_head, open_pretrained, save_for_timm, set_head
from reliamatch.photos.report import Assessment, render
from reliamatch.photos.scanning import scan
from reliamatch.photos.tables import write_csv
from reliamatch.photos.training import train_frozen
from reliamatch.photos.verdicts import Exemplars, as_index, judge, with_unreadable

MIN_STEPS = 20


@dataclass(frozen=True, repr=False)
class Result:
    """What `fit` wrote. `print` it for a summary."""

    folder: Path
    predictions: pd.DataFrame
    inventory: Inventory
    outcome: Assessment

    @property
    def report(self) -> Path:
        return self.folder / results.REPORT

    def _repr_html_(self) -> str:
        """A notebook shows the report, in a frame so that their styles stay apart."""
        page = html.escape(self.report.read_text(encoding="utf-8"))
        return f'<iframe srcdoc="{page}" title="Report" sandbox style="width: 100%; height: 900px; border: 0"></iframe>'

    def __repr__(self) -> str:
        lines = [self.outcome.headline, self.outcome.explanation, count_statuses(self.predictions)]
        return "\n".join([*lines, f"Report: {self.report}"])


def count_statuses(predictions: pd.DataFrame) -> str:
    counts = predictions["status"].value_counts()
    words = {"given": "given", "accepted": "accepted", "review": "to review", "unreadable": "unreadable"}
    parts = [f"{counts[status]:,} {word}" for status, word in words.items() if status in counts]
    return f"{len(predictions):,} images: {', '.join(parts)}."


def check(
    photos: str | Path,
    labels: str | Path | None = None,
    *,
    file_column: str | None = None,
    label_column: str | None = None,
    cache: str | Path | None = None,
) -> Inventory:
    """Decode every image, and find class counts, unreadable files, unmatched rows and duplicates. Needs no backbone."""
    inventory = Inventory.of(photos, labels, file_column, label_column)
    inventory.settle(scan(inventory.root, inventory.images, None, cache))
    return inventory


def fit(
    photos: str | Path,
    labels: str | Path | None = None,
    *,
    out: str | Path,
    backbone: str | Path = BACKBONE,
    image_size: int | None = None,
    finetune: bool = False,
    steps: int = FINETUNE_STEPS,
    flip: bool = True,
    colour: bool = True,
    seed: int = 0,
    device: str | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    cache: str | Path | None = None,
) -> Result:
    """Train on a partly labeled folder, and write predictions, a timm model and a report into `out`.

    Labels come from class subfolders, or from the CSV or Excel table `labels`. `steps`, `flip` and `colour` act only
    with `finetune`: a frozen backbone sees each picture once, unchanged.
    """
    chosen = Settings(seed=seed, flip=flip, colour=colour, pretrained=finetune)  # validates, and reads "false" as False
    seed, finetune, out = chosen.seed, chosen.pretrained, Path(out).expanduser()
    if steps < MIN_STEPS:
        raise ReliaMatchError(f"Fine-tuning needs at least {MIN_STEPS} steps, not {steps}.")
    inventory = Inventory.of(photos, labels, file_column, label_column)
    inventory.require_classes()
    facts: dict[str, Any] = {"reliamatch": reliamatch.__version__, "seed": seed}

    with results.new_result(out, facts) as staging:
        network = open_pretrained(str(backbone), image_size, _runtime(device))
        found = scan(inventory.root, inventory.images, network, cache)
        inventory.settle(found)
        inventory.require_classes()

        classes, spare = list(inventory.counts), inventory.spare_copies
        numbers = {name: number for number, name in enumerate(classes)}
        distinct = [row for row, path in enumerate(found.readable) if path not in spare]
        paths, features = [found.readable[row] for row in distinct], found.features[distinct]
        given = torch.tensor([numbers.get(inventory.labels.get(path, ""), UNLABELED) for path in paths])
        if finetune:
            files = [inventory.root / path for path in paths]
            network, comparison = train_whole(
                network, files, features, given, classes, seed=seed, steps=steps, flip=chosen.flip, colour=chosen.colour
            )
            features = _features_again(inventory.root, paths, network, cache)
        else:
            head, comparison = train_frozen(features, given, seed)
            set_head(network, head, classes)

        exemplars = Exemplars.choose(get_head(network), features, given, seed)
        judged = judge(get_head(network), exemplars, features, classes).set_index(as_index(paths))
        _mark_given(judged, inventory, comparison.delivered)
        outcome = Assessment(comparison, finetune)
        predictions = with_unreadable(_with_copies(judged, inventory), inventory.unreadable)
        facts |= {"backbone": network.name, "image_size": network.shape[-1], "classes": classes} | outcome.facts
        if finetune:
            facts["finetuning"] = {"steps": steps, "flip": chosen.flip, "colour": chosen.colour}

        save_for_timm(network, staging / results.MODEL)
        save_tree(staging / results.EXEMPLARS, exemplars._asdict(), *results.EXEMPLARS_FORMAT)
        write_csv(staging / results.PREDICTIONS, predictions)
        write_atomically(staging / results.REPORT, render(inventory, outcome, judged, predictions, facts))
    return Result(out, predictions, inventory, outcome)


def predict(
    result: str | Path,
    photos: str | Path,
    *,
    out: str | Path | None = None,
    device: str | None = None,
    cache: str | Path | None = None,
) -> pd.DataFrame:
    """Label every image under `photos` with what `fit` wrote to `result`. With `out`, also write the table as CSV."""
    folder, root = Path(result).expanduser(), Path(photos).expanduser()
    target = None if out is None else Path(out).expanduser()
    classes = results.open_result(folder)["classes"]
    if target:
        results.check_predictions_target(target)
    listing = list_folder(root)
    network = open_pretrained(str((folder / results.MODEL).resolve()), None, _runtime(device), classes)
    found = scan(root, listing.images, network, cache)
    if not found.readable:
        path, reason = next(iter(found.unreadable.items()))
        raise ReliaMatchError(f"No image in {root} can be read. {path}: {reason}.")
    exemplars = Exemplars(**load_tree(folder / results.EXEMPLARS, *results.EXEMPLARS_FORMAT))
    judged = judge(get_head(network), exemplars, found.features, classes).set_index(as_index(found.readable))
    predictions = with_unreadable(judged, listing.closed | found.unreadable)
    if target:
        write_csv(target, predictions)
    return predictions


def _runtime(device: str | None) -> Runtime:
    runtime = Runtime.detect(device)
    runtime.tune_process()
    return runtime


def _features_again(root: Path, paths: list[str], network: Classifier, cache: str | Path | None) -> torch.Tensor:
    found = scan(root, paths, network, cache)
    for path, reason in found.unreadable.items():
        raise ReliaMatchError(f"{path} changed during training ({reason}). Run the same command again.")
    return found.features


def _mark_given(judged: pd.DataFrame, inventory: Inventory, held_out: HeldOut) -> None:
    """A given label stays as it is. Its confidence is that of a model that was trained without it."""
    given = judged.index.intersection(as_index(inventory.labels))
    judged.loc[given, "label"] = [inventory.labels[path] for path in given]
    judged.loc[given, ["confidence", "status", "rejected_by", "runner_up"]] = float("nan"), "given", "", ""

    probabilities, classes = (held_out.sharpness * held_out.logits).double().softmax(dim=1), list(inventory.counts)
    tested = judged.index[held_out.rows.numpy()]
    judged.loc[tested, "confidence"] = probabilities.gather(1, held_out.labels[:, None])[:, 0].numpy()
    best, guesses = probabilities.max(dim=1)
    doubted = ~held_out.hits & (best > 0.5)
    if doubted.any():
        names = [classes[guess] for guess in guesses[doubted].tolist()]
        judged.loc[tested[doubted.numpy()], ["runner_up", "note"]] = [(name, f"looks like {name}") for name in names]

    for path in judged.index.intersection(as_index(inventory.conflicts)):
        note = f"labeled both {' and '.join(inventory.conflicts[path])}"
        judged.loc[path, ["status", "rejected_by", "note"]] = "review", "conflict", note


def _with_copies(judged: pd.DataFrame, inventory: Inventory) -> pd.DataFrame:
    originals = {copy: paths[0] for paths in inventory.duplicates for copy in paths[1:]}
    copies = judged.loc[as_index(originals.values())].set_index(as_index(originals))
    notes = [
        note or f"copy of {printable(path)}" for note, path in zip(copies["note"], originals.values(), strict=True)
    ]
    return pd.concat([judged, copies.assign(note=notes)]) if originals else judged
