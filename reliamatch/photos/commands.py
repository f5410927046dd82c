"""`fit`, `predict` and `evaluate`. The command line passes its arguments straight to these."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import reliamatch
from reliamatch.config import Settings
from reliamatch.data.training import UNLABELED
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import load_tree, save_tree, write_atomically
from reliamatch.errors import ReliaMatchError, check_name
from reliamatch.fewlabels.classifier import FewLabelClassifier, check_options
from reliamatch.fewlabels.evidence import HeldOut
from reliamatch.photos import BACKBONE, FINETUNE_STEPS, PRECISION, finetuning, results
from reliamatch.photos.cache import cache_folder
from reliamatch.photos.evaluation import Evaluation
from reliamatch.photos.folders import fold, list_folder, some
from reliamatch.photos.inventory import Inventory, in_order, printable
from reliamatch.photos.labeling import suggestions
from reliamatch.photos.network import Head, get_head, open_pretrained, save_for_timm, set_head
from reliamatch.photos.pictures import Reading
from reliamatch.photos.report import Assessment, render
from reliamatch.photos.scanning import Scan, scan
from reliamatch.photos.sorting import check_copy_target, copy_into_classes
from reliamatch.photos.tables import PROBABILITY
from reliamatch.photos.training import TITLES, frozen
from reliamatch.photos.verdicts import Exemplars, as_index, class_probabilities, judge, with_unreadable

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
        lines = [self.outcome.headline, *self.outcome.findings, count_statuses(self.predictions)]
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
    precision: float = PRECISION,
    model: str = "auto",
    group_column: str | None = None,
    group_pattern: str | None = None,
    probabilities: bool = False,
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

    The labels are read as `check` reads them. `precision` is the share of the accepted labels that must be right.
    `model` overrules the choice between "labels", "pool" and "finetuned". Images with the same value in the table's
    `group_column`, or the same match of `group_pattern` in their path, are held out together. `probabilities` adds
    a column for each class. `steps` and `flip` act only in fine-tuning, which changes no colours whatever `colour` is.
    """
    chosen = Settings(seed=seed, flip=flip, colour=colour, pretrained=finetune)  # validates, and reads "false" as False
    seed, out, forced = (
        chosen.seed,
        Path(out).expanduser(),
        check_name("model", model, ["auto", *TITLES]) == "finetuned",
    )
    finetune, learner = chosen.pretrained or forced, _learner("auto" if forced else model, precision, seed)
    if finetune and learner.model != "auto":
        raise ReliaMatchError(f"--model {model} keeps the network frozen, so it cannot go with --finetune.")
    if steps < MIN_STEPS:
        raise ReliaMatchError(f"Fine-tuning needs at least {MIN_STEPS} steps, not {steps}.")
    inventory = Inventory.of(
        photos, labels, file_column, label_column, unlabeled, folder_labels, exclude, group_column, group_pattern
    )
    inventory.require_classes()
    facts: dict[str, Any] = {"reliamatch": reliamatch.__version__, "seed": seed, "precision": precision}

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
        paths = [found.readable[row] for row in distinct]
        features = found.features if len(distinct) == len(found.readable) else found.features[distinct]
        given = np.array([numbers.get(inventory.labels.get(path, ""), UNLABELED) for path in paths])
        groups = [inventory.groups.get(path) for path in paths] if inventory.groups else None
        trained, tuner = frozen(learner.fit(features.numpy(), given, groups)), None
        worth_labeling = suggestions.suggest(learner, features.numpy(), given, seed)

        def embed(network: Classifier, names: list[str]) -> torch.Tensor:
            return _features_again(inventory.root, names, network, cache, found.reading)

        if finetune:
            files = [inventory.root / path for path in paths if path in inventory.labels]
            images = finetuning.read_images(files, network.shape[-1], found.reading)
            facts["finetuning"] = options = {"steps": steps, "flip": chosen.flip, "colour": chosen.colour}
            tuner = finetuning.FineTuner.of(network, images, classes, cache_folder(cache), seed=seed, **options)
            network, features, trained = finetuning.finetune(
                tuner,
                learner,
                features.numpy(),
                given,
                forced,
                lambda tuned, rows: embed(tuned, [paths[row] for row in rows]),
            )
        set_head(network, trained.head, classes)

        exemplars = Exemplars.choose(trained.head, features, torch.from_numpy(given), trained.thresholds, seed)
        judged = judge(trained.head, exemplars, features, classes).set_index(as_index(paths))
        _mark_given(judged, inventory, trained.delivered)
        chances = [class_probabilities(trained.head, features, paths, classes)] if probabilities else []
        splits: dict[str, Evaluation] = {}
        if held := [path for path in inventory.held_out if path not in spare]:
            unseen = embed(network, held)
            chances.append(class_probabilities(trained.head, unseen, held, classes))
            scored = judge(trained.head, exemplars, unseen, classes).set_index(as_index(held))
            scored["truth"] = [inventory.held_out[path] for path in held]
            splits = {name: Evaluation(rows) for name, rows in scored.groupby(inventory.splits)}
            judged = pd.concat([judged, _mark_held_out(scored, chances[-1])])
        outcome = Assessment(trained, finetune, splits, classes, precision, groups_given=groups is not None)
        predictions = _predictions(_with_copies(judged, inventory), inventory.unreadable)
        if probabilities:
            predictions = _with_probabilities(predictions, pd.concat(chances), inventory.duplicates)
        facts |= {"backbone": network.name, "image_size": network.shape[-1], "classes": classes} | outcome.facts
        facts["reading"] = found.reading._asdict()

        seen = [
            pixels.hex() for path, pixels in zip(found.readable, found.pixels, strict=True) if path in inventory.labels
        ]
        suggested = judged.iloc[worth_labeling]
        write_atomically(staging / results.SUGGESTIONS, suggestions.as_csv(suggested["label"], inventory))
        save_for_timm(network, staging / results.MODEL)
        save_tree(staging / results.EXEMPLARS, exemplars._asdict() | {"seen": seen}, *results.EXEMPLARS_FORMAT)
        results.write_csv(staging / results.PREDICTIONS, predictions)
        write_atomically(
            staging / results.REPORT, render(inventory, outcome, judged, predictions, facts, found.reading, suggested)
        )
    if tuner:
        tuner.clear()
    return Result(out, predictions, inventory, outcome)


def predict(
    result: str | Path,
    photos: str | Path,
    *,
    out: str | Path | None = None,
    copy_to: str | Path | None = None,
    probabilities: bool = False,
    device: str | None = None,
    exclude: str | Sequence[str] = (),
    cache: str | Path | None = None,
) -> pd.DataFrame:
    """Label a folder of images, or one file, with what `fit` wrote to `result`.

    With `out`, also write a CSV file. With `copy_to`, also copy the images there, into a folder for each class.
    """
    stored, target = _Stored(result), None if out is None else Path(out).expanduser()
    if target:
        results.check_predictions_target(target, cache)
    if sorted_into := copy_to and Path(copy_to).expanduser():
        check_copy_target(sorted_into, Path(photos).expanduser())
    listing = list_folder(Path(photos).expanduser(), exclude)
    head, found, judged = stored.apply(listing.root, listing.images, device, cache)
    predictions = _predictions(judged, listing.closed | found.unreadable)
    if probabilities:
        chances = class_probabilities(head, found.features, found.readable, stored.classes)
        predictions = _with_probabilities(predictions, chances, [])
    if target:
        results.write_predictions(target, predictions, cache)
    if sorted_into:
        copy_into_classes(listing.root, predictions, stored.classes, sorted_into)
    return predictions


def evaluate(
    result: str | Path,
    photos: str | Path,
    labels: str | Path | pd.DataFrame | None = None,
    *,
    device: str | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    unlabeled: str | None = None,
    folder_labels: bool | None = None,
    exclude: str | Sequence[str] = (),
    cache: str | Path | None = None,
) -> Evaluation:
    """Score `result` on labeled images, which are read as `check` reads them. Those that it was taught are left out."""
    stored = _Stored(result)
    inventory = Inventory.of(photos, labels, file_column, label_column, unlabeled, folder_labels, exclude)
    if not (labeled := sorted(inventory.labels | inventory.held_out)):
        advice = "Put them in a subfolder for each class, or pass a table with --labels."
        raise ReliaMatchError(f"No image in {inventory.root} has a label to score against. {advice}")
    _, found, judged = stored.apply(inventory.root, labeled, device, cache)
    inventory.settle(found)
    truth, spare = inventory.labels | inventory.held_out, inventory.spare_copies
    pictures = {path: pixels for path, pixels in zip(found.readable, found.pixels, strict=True) if path not in spare}
    seen = {path for path, pixels in pictures.items() if pixels.hex() in (stored.seen or ())}
    if not (paths := [path for path in pictures if path in truth and path not in seen]):
        raise ReliaMatchError(f"{inventory.root} has no labeled image that the model was not trained on.")

    spelling = {fold(name): name for name in stored.classes}
    names = [spelling.get(fold(truth[path]), truth[path]) for path in paths]
    if len(unknown := set(names) - set(stored.classes)) == len(set(names)):
        raise ReliaMatchError(f"The model knows {some(stored.classes)}, and none of {some(in_order(unknown))}.")
    notes = [
        f"{title}: {len(lines):,}, such as {lines[0]}."
        for title, lines in inventory.findings().items()
        if title != "Notes"
    ]
    if seen:
        notes.append(f"Left out, as the model was trained on their labels: {len(seen):,}.")
    if stored.seen is None:
        notes.append("This result does not record its training images, so any that are here were scored too.")
    if unknown:
        notes.append(f"Unknown to the model, so always scored as wrong: {some(in_order(unknown))}.")
    return Evaluation(judged.loc[as_index(paths)].assign(truth=names), notes)


class _Stored:
    """A result that `fit` wrote."""

    def __init__(self, result: str | Path) -> None:
        self.folder = Path(result).expanduser()
        stamp = results.open_result(self.folder)
        self.classes, self.reading = stamp["classes"], stamp["reading"]
        tree = load_tree(self.folder / results.EXEMPLARS, *results.EXEMPLARS_FORMAT, oldest=1)
        self.seen = set(tree.pop("seen")) if "seen" in tree else None  # digests of the labeled pictures
        self.exemplars = Exemplars(**tree)

    def apply(
        self, root: Path, paths: list[str], device: str | None, cache: str | Path | None
    ) -> tuple[Head, Scan, pd.DataFrame]:
        network = open_pretrained(str((self.folder / results.MODEL).resolve()), None, _runtime(device), self.classes)
        head, found = get_head(network), scan(root, paths, network, cache, self.reading)
        if not found.readable:
            path, reason = next(iter(found.unreadable.items()))
            raise ReliaMatchError(f"No image in {root} can be read. {path}: {reason}.")
        return (
            head,
            found,
            judge(head, self.exemplars, found.features, self.classes).set_index(as_index(found.readable)),
        )


def _learner(model: str, precision: float, seed: int) -> FewLabelClassifier:
    try:
        check_options(model, precision)
    except ValueError as error:
        raise ReliaMatchError(str(error)) from None
    return FewLabelClassifier(model, precision=precision, random_state=seed)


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

    chances, doubted, tested = held_out.probabilities, held_out.doubted, judged.index[held_out.rows]
    judged.loc[tested, "confidence"] = chances[np.arange(len(chances)), held_out.labels]
    if doubted.any():
        names = np.array(list(inventory.counts), object)[chances[doubted].argmax(axis=1)]
        judged.loc[tested[doubted], ["runner_up", "note"]] = [(name, f"looks like {name}") for name in names]

    for path in judged.index.intersection(as_index(inventory.conflicts)):
        note = f"labeled both {' and '.join(inventory.conflicts[path])}"
        judged.loc[path, ["status", "rejected_by", "note"]] = "review", "conflict", note


def _mark_held_out(scored: pd.DataFrame, chances: pd.DataFrame) -> pd.DataFrame:
    """The images of the `val` and `test` splits keep their given labels."""
    rows = list(zip(scored["truth"], scored["label"], chances.to_dict("records"), strict=True))
    return scored.drop(columns="truth").assign(
        label=scored["truth"],
        confidence=[by_class.get(truth, 0.0) for truth, _, by_class in rows],
        status="given",
        rejected_by="",
        note=["held out" if truth == guess else f"held out, looks like {guess}" for truth, guess, _ in rows],
        runner_up="",
    )


def _with_probabilities(table: pd.DataFrame, chances: pd.DataFrame, duplicates: list[list[str]]) -> pd.DataFrame:
    originals = {copy: paths[0] for paths in duplicates for copy in paths[1:]}
    chances = chances.reindex(as_index(originals.get(path, path) for path in table["path"]))
    return pd.concat([table, chances.add_prefix(PROBABILITY).reset_index(drop=True)], axis=1)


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
