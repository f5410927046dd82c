"""`--finetune`: train the network's last layers on the labeled images, starting from the frozen model."""

import copy
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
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
from reliamatch.loop import Loop
from reliamatch.photos.network import Head, feature_identity, get_head, set_head
from reliamatch.photos.pictures import Reading, as_batch, read_ahead, read_picture
from reliamatch.photos.scanning import progress_bar
from reliamatch.photos.training import Trained, as_head, frozen

FOLDS = 3  # each costs a whole run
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
    "operations": 1,
    "operation_chance": 0.5,
    "magnitude": 0.3,
    "cutout": 0,  # it would cover the small defect that makes the class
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
    ) -> "FineTuner":
        settings = Settings(**FINETUNING | chosen, images=steps * BATCH)
        job = settings.run_id(fingerprint(images, note=feature_identity(network)))
        return cls(network, images, classes, settings, cache / "finetuning" / job)

    def train(self, head: Head, labels: np.ndarray, title: str = "Fine-tuning") -> Classifier:
        """`labels` has an entry for each of `images`. Those with -1 are left out."""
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
    embed: Callable[[Classifier], Tensor],
) -> tuple[Classifier, Tensor, Trained]:
    """The network to deliver, its features of every row, and the evidence. Its rival is the frozen `fitted`."""
    given, seed, folds = labels >= 0, tuner.settings.seed, np.full(len(labels), NEVER)
    folds[given] = deal_folds(labels[given], fitted.groups_[given], FOLDS, seed)
    refitted, heads = copy.copy(fitted).set_params(model=fitted.model_, warm_start=True), dict[int, Head]()

    def try_frozen(known: np.ndarray, rows: np.ndarray) -> np.ndarray:
        head = heads[folds[rows[0]]] = as_head(refitted.fit(features, known, fitted.groups_))
        return head.logits(torch.from_numpy(features[rows])).numpy()

    def try_tuned(known: np.ndarray, rows: np.ndarray) -> np.ndarray:
        tuned = tuner.train(heads[folds[rows[0]]], known[given], f"Fine-tuning, fold {folds[rows[0]] + 1}")
        return get_head(tuned).logits(tuned.embed(tuner.images[torch.from_numpy(known[given] < 0)])[0].cpu()).numpy()

    before, after = (hold_out(trial, labels, fitted.groups_, folds) for trial in (try_frozen, try_tuned))
    (gain, wins), kept = compare(before, after, expected=0), frozen(fitted)
    if not (wins or forced):
        reason = f"Fine-tuning did no better on the held-out labels, so the network stays frozen. {kept.reason}"
        return tuner.network, torch.from_numpy(features), replace(kept, reason=reason, tried=(before, after), gain=gain)

    tuned = tuner.train(kept.head, labels[given])
    head, features_now = get_head(tuned), embed(tuned)
    forecast = Forecast(after, head.logits(features_now).numpy()[~given], folds.max() + 1, seed)
    reason = "Fine-tuning did better on the held-out labels." if wins else "You chose it over the frozen network."
    trained = replace(
        kept,
        head=head.scaled(after.factor),
        model="finetuned",
        reason=reason,
        delivered=after,
        tried=(before, after),
        gain=gain,
        accuracy=forecast.accuracy,
        thresholds=forecast.thresholds(fitted.precision),
    )
    return tuned, features_now, trained


def _freeze_early_layers(backbone: Any) -> None:
    """timm orders the layers of an architecture, with the classifier last."""
    layers = group_parameters(backbone, backbone.group_matcher(coarse=False), return_values=True)
    for number, parameters in layers.items():
        for parameter in parameters:
            parameter.requires_grad_(number >= (1 - TRAINED_SHARE) * max(layers))


def _keep_statistics(norm: nn.Module, _: object) -> None:
    """The head was fitted to the pretrained BatchNorm statistics, and small batches would only disturb them."""
    norm.training = False
