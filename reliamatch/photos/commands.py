"""`fit` and `predict`. The command line passes its arguments straight to these."""

import html
from collections.abc import Sequence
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
from reliamatch.photos.pictures import Reading
from reliamatch.photos.report import Assessment, Score, render
from reliamatch.photos.scanning import scan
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


def fit(
    photos: str | Path,
    labels: str | Path | pd.DataFrame | None = None,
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
    unlabeled: str | None = None,
    folder_labels: bool | None = None,
    exclude: str | Sequence[str] = (),
    cache: str | Path | None = None,
) -> Result:
    """Train on a partly labeled folder, and write predictions, a timm model and a report into `out`.

    The labels are read as `check` reads them. `steps`, `flip` and `colour` act only with `finetune`:
    a frozen backbone sees each picture once, unchanged.
    """
    chosen = Settings(seed=seed, flip=flip, colour=colour, pretrained=finetune)  # validates, and reads "false" as False
    seed, finetune, out = chosen.seed, chosen.pretrained, Path(out).expanduser()
    if steps < MIN_STEPS:
        raise ReliaMatchError(f"Fine-tuning needs at least {MIN_STEPS} steps, not {steps}.")
    inventory = Inventory.of(photos, labels, file_column, label_column, unlabeled, folder_labels, exclude)
    inventory.require_classes()
    facts: dict[str, Any] = {"reliamatch": reliamatch.__version__, "seed": seed}

    with results.new_result(out, facts) as staging:
        network = open_pretrained(str(backbone), image_size, _runtime(device))
        found = scan(inventory.root, inventory.images, network, cache)
        inventory.settle(found)
        inventory.require_classes()

        classes, spare = list(inventory.counts), inventory.spare_copies
        numbers = {name: number for number, name in enumerate(classes)}
        distinct = [
            row for row, path in enumerate(found.readable) if path not in spare and path not in inventory.held_out
        ]
        paths, features = [found.readable[row] for row in distinct], found.features[distinct]
        given = torch.tensor([numbers.get(inventory.labels.get(path, ""), UNLABELED) for path in paths])
        if finetune:
            files = [inventory.root / path for path in paths]
            network, comparison = train_whole(
                network,
                files,
                found.reading,
                features,
                given,
                classes,
                seed=seed,
                steps=steps,
                flip=chosen.flip,
                colour=chosen.colour,
            )
            features = _features_again(inventory.root, paths, network, cache, found.reading)
        else:
            head, comparison = train_frozen(features, given, seed)
            set_head(network, head, classes)

        exemplars = Exemplars.choose(get_head(network), features, given, seed)
        judged = judge(get_head(network), exemplars, features, classes).set_index(as_index(paths))
        _mark_given(judged, inventory, comparison.delivered)
        scores: dict[str, Score] = {}
        if held := [path for path in inventory.held_out if path not in spare]:
            unseen = _features_again(inventory.root, held, network, cache, found.reading)
            scored, scores = _score(inventory, held, get_head(network).logits(unseen))
            judged = pd.concat([judged, scored])
        outcome = Assessment(comparison, finetune, scores)
        predictions = _predictions(_with_copies(judged, inventory), inventory.unreadable)
        facts |= {"backbone": network.name, "image_size": network.shape[-1], "classes": classes} | outcome.facts
        facts["reading"] = found.reading._asdict()
        if finetune:
            facts["finetuning"] = {"steps": steps, "flip": chosen.flip, "colour": chosen.colour}

        save_for_timm(network, staging / results.MODEL)
        save_tree(staging / results.EXEMPLARS, exemplars._asdict(), *results.EXEMPLARS_FORMAT)
        results.write_csv(staging / results.PREDICTIONS, predictions)
        write_atomically(
            staging / results.REPORT, render(inventory, outcome, judged, predictions, facts, found.reading)
        )
    return Result(out, predictions, inventory, outcome)


def predict(
    result: str | Path,
    photos: str | Path,
    *,
    out: str | Path | None = None,
    device: str | None = None,
    exclude: str | Sequence[str] = (),
    cache: str | Path | None = None,
) -> pd.DataFrame:
    """Label a folder of images, or one file, with what `fit` wrote to `result`. With `out`, also write a CSV file."""
    folder, root = Path(result).expanduser(), Path(photos).expanduser()
    target = None if out is None else Path(out).expanduser()
    stamp = results.open_result(folder)
    classes = stamp["classes"]
    if target:
        results.check_predictions_target(target, cache)
    listing = list_folder(root, exclude)
    network = open_pretrained(str((folder / results.MODEL).resolve()), None, _runtime(device), classes)
    found = scan(listing.root, listing.images, network, cache, stamp["reading"])
    if not found.readable:
        path, reason = next(iter(found.unreadable.items()))
        raise ReliaMatchError(f"No image in {root} can be read. {path}: {reason}.")
    exemplars = Exemplars(**load_tree(folder / results.EXEMPLARS, *results.EXEMPLARS_FORMAT))
    judged = judge(get_head(network), exemplars, found.features, classes).set_index(as_index(found.readable))
    predictions = _predictions(judged, listing.closed | found.unreadable)
    if target:
        results.write_predictions(target, predictions, cache)
    return predictions


def _runtime(device: str | None) -> Runtime:
    runtime = Runtime.detect(device)
    runtime.tune_process()
    return runtime


def _features_again(
    root: Path, paths: list[str], network: Classifier, cache: str | Path | None, reading: Reading
) -> torch.Tensor:
    found = scan(root, paths, network, cache, reading)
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


def _score(inventory: Inventory, paths: list[str], logits: torch.Tensor) -> tuple[pd.DataFrame, dict[str, Score]]:
    """Rows for the held-out images, which keep their given labels, and the accuracy on each split."""
    probabilities = pd.DataFrame(logits.double().softmax(dim=1).numpy(), as_index(paths), list(inventory.counts))
    labels, guesses = pd.Series([inventory.held_out[path] for path in paths]), probabilities.idxmax(axis=1)
    hits = pd.Series(labels.to_numpy() == guesses.to_numpy(), guesses.index)
    rows = {
        "label": labels.to_numpy(),
        "confidence": [
            row.get(label, 0.0) for row, label in zip(probabilities.to_dict("records"), labels, strict=True)
        ],
        "status": "given",
        "rejected_by": "",
        "note": [
            "held out" if hit else f"held out, looks like {name}" for hit, name in zip(hits, guesses, strict=True)
        ],
        "runner_up": "",
    }
    by_split = hits.groupby([inventory.splits[path] for path in paths])
    scores = {split: Score(int(found.sum()), len(found)) for split, found in by_split}
    return pd.DataFrame(rows, guesses.index), scores


def _predictions(judged: pd.DataFrame, unreadable: dict[str, str]) -> pd.DataFrame:
    """`predicted` repeats each guess, so that a label that the user corrects can be told from one left alone."""
    table = with_unreadable(judged, unreadable)
    return table.assign(predicted=table["label"].where(table["status"] != "given", ""))


def _with_copies(judged: pd.DataFrame, inventory: Inventory) -> pd.DataFrame:
    originals = {copy: paths[0] for paths in inventory.duplicates for copy in paths[1:]}
    copies = judged.loc[as_index(originals.values())].set_index(as_index(originals))
    notes = [
        note or f"copy of {printable(path)}" for note, path in zip(copies["note"], originals.values(), strict=True)
    ]
    return pd.concat([judged, copies.assign(note=notes)]) if originals else judged
