"""`--finetune`: train the network's last layers on the labeled images, and fit a new head to its features."""

import copy
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from timm.models import group_parameters
from torch import Tensor, nn

from reliamatch.config import Settings
from reliamatch.data.training import TrainingData, fingerprint
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.runtime import Runtime
from reliamatch.fewlabels import FewLabelClassifier
from reliamatch.fewlabels.choice import compare
from reliamatch.fewlabels.evidence import Forecast, hold_out
from reliamatch.fewlabels.folds import NEVER, deal_folds
from reliamatch.fewlabels.heads import labels_only
from reliamatch.fewlabels.space import sample
from reliamatch.loop import Loop
from reliamatch.photos.network import Head, feature_identity, set_head
from reliamatch.photos.pictures import Reading, as_batch, read_ahead, read_picture
from reliamatch.photos.scanning import progress_bar
from reliamatch.photos.training import Trained, as_head, frozen

FOLDS = 3  # each costs a whole run
FOLD_POOL = 2000  # unlabeled images that each fold embeds again
TRAINED_SHARE = 1 / 3  # of the layers. The earlier ones need no gradients, which nearly halves the time of a step
START_FACTOR = 0.5  # on the head's logits. It fits the labels already, and a confident head would teach nothing
BATCH = 16
FINETUNING: dict[str, Any] = {
    "method": "supervised",
    "dataset": "own",
    "pretrained": True,
    "rounds": 1,
    "batch_size": BATCH,
    "optimizer": "adamw",
    "learning_rate": 1e-4,
    "weight_decay": 0.05,
    "warmup": 0.1,
    "shift": 0.0625,
    "view": "weak",
    "curve_points": 1,
}


def read_images(files: list[Path], side: int, reading: Reading) -> Tensor:
    images = torch.empty(len(files), 3, side, side, dtype=torch.uint8)
    with progress_bar("Reading", len(files)) as bar:
        for place, picture in enumerate(read_ahead(lambda file: read_picture(file, side, reading=reading), files)):
            images[place] = as_batch([picture])[0]
            bar.update()
    return images


@dataclass(frozen=True)
class FineTuner:
    """`images` are the labeled rows' pictures. Runs keep checkpoints in `folder`, so the same call resumes them."""

    network: Classifier
    images: Tensor
    classes: list[str]
    settings: Settings
    folder: Path

    @classmethod
    def of(
        cls, network: Classifier, images: Tensor, classes: list[str], cache: Path, steps: int, **chosen: Any
    ) -> FineTuner:
        settings = Settings(**FINETUNING | chosen, images=steps * BATCH)
        job = settings.run_id(fingerprint(images, note=feature_identity(network)))
        return cls(network, images, classes, settings, cache / "finetuning" / job)

    def train(self, features: np.ndarray, labels: np.ndarray, title: str = "Fine-tuning") -> Classifier:
        """The frozen `features` and the `labels` have a row for each of `images`. Those with -1 are left out.

        Training starts from logistic regression, since a random head's gradients would damage the features.
        """
        head = Head(*(torch.from_numpy(part).float() for part in labels_only(features, labels)))
        start, kept = copy.deepcopy(self.network), torch.from_numpy(labels >= 0)
        set_head(start, head.scaled(START_FACTOR), self.classes)
        _freeze_early_layers(start.backbone)
        data = TrainingData(self.images[kept], torch.from_numpy(labels)[kept], tuple(self.classes))
        runtime = Runtime(start.device, start.half_precision)  # a run is too short to repay compiling
        name = fingerprint(*head, note=self.folder.name)
        with start.lent(name) as backbone, progress_bar(title, self.settings.images) as bar:
            loop = Loop(
                data,
                self.settings.replace(backbone=backbone, labels=len(data.images)),
                runtime=runtime,
                checkpoints=self.folder,
                on_progress=lambda now: bar.update(now.images - bar.n),
            )
            for module in loop.trainer.model.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    module.register_forward_pre_hook(_keep_statistics)
            return loop.finish()

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def finetune(
    tuner: FineTuner,
    fitted: FewLabelClassifier,
    features: np.ndarray,
    labels: np.ndarray,
    forced: bool,
    embed: Callable[[Classifier, np.ndarray], Tensor],
) -> tuple[Classifier, Tensor, Trained]:
    """The network to deliver, its features of every row, and the evidence. Its rival is the frozen `fitted`.

    `embed` gives a network's features of some rows.
    """
    given, seed, folds = labels >= 0, tuner.settings.seed, np.full(len(labels), NEVER)
    folds[given] = deal_folds(labels[given], fitted.groups_[given], FOLDS, seed)
    pool = np.flatnonzero(~given)
    used = np.union1d(np.flatnonzero(given), pool[sample(len(pool), FOLD_POOL, seed)])

    def scores(vectors: np.ndarray, known: np.ndarray, rows: np.ndarray) -> np.ndarray:
        head = refit(fitted, vectors, known[used])
        return head.logits(torch.from_numpy(vectors[used.searchsorted(rows)])).numpy()

    def try_tuned(known: np.ndarray, rows: np.ndarray) -> np.ndarray:
        tuned = tuner.train(features[given], known[given], f"Fine-tuning, fold {folds[rows[0]] + 1}")
        return scores(embed(tuned, used).numpy(), known, rows)

    trials = partial(scores, features[used]), try_tuned
    before, after = (hold_out(trial, labels, fitted.groups_, folds) for trial in trials)
    (gain, wins), kept = compare(before, after, expected=0), frozen(fitted)
    if not (wins or forced):
        reason = f"Fine-tuning did no better on the held-out labels, so the network stays frozen. {kept.reason}"
        return tuner.network, torch.from_numpy(features), replace(kept, reason=reason, tried=(before, after), gain=gain)

    tuned = tuner.train(features[given], labels[given])
    vectors = embed(tuned, np.arange(len(labels)))
    head = refit(fitted, vectors.numpy(), labels)
    forecast = Forecast(after, head.logits(vectors).numpy()[~given], folds.max() + 1, seed)
    trained = replace(
        kept,
        head=head.scaled(after.factor),
        model="finetuned",
        reason="Fine-tuning did better on the held-out labels." if wins else "You chose it over the frozen network.",
        delivered=after,
        tried=(before, after),
        gain=gain,
        accuracy=forecast.accuracy,
        thresholds=forecast.thresholds(fitted.precision),
    )
    return tuned, vectors, trained


def refit(fitted: FewLabelClassifier, features: np.ndarray, labels: np.ndarray) -> Head:
    """The same kind of head on other features, uncalibrated: a network that has learned the labels cannot be tested."""
    again = clone(fitted).set_params(model=fitted.model_).fit(features, labels)
    return as_head(again).scaled(1 / again.held_out_[again.model_].factor)


def _freeze_early_layers(backbone: Any) -> None:
    """timm orders the layers of an architecture, with the classifier last."""
    layers = group_parameters(backbone, backbone.group_matcher(coarse=False), return_values=True)
    for number, parameters in layers.items():
        for parameter in parameters:
            parameter.requires_grad_(number >= (1 - TRAINED_SHARE) * max(layers))


def _keep_statistics(norm: nn.Module, _: object) -> None:
    """The head was fitted to the pretrained BatchNorm statistics, and small batches would only disturb them."""
    norm.training = False
