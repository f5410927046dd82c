"""`--finetune`: train the whole network through the same loop, starting from the frozen network and its head."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reliamatch.data.training import UNLABELED, TrainingData
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.runtime import Runtime
from reliamatch.loop import Loop
from reliamatch.photos.estimate import cross_validate
from reliamatch.photos.heads import PLUS, training_rows
from reliamatch.photos.network import get_head, set_head
from reliamatch.photos.pictures import Reading, as_batch, read_ahead, read_picture
from reliamatch.photos.scanning import progress_bar
from reliamatch.photos.training import Comparison, Learner
from reliamatch.recipes import recipe

FOLDS = 3  # each costs a whole run
POOL_BYTES = 2**31  # of decoded pictures in memory
BATCH = 32
FINETUNING: dict[str, Any] = PLUS | {
    "pretrained": True,
    "rounds": 4,
    "first_round": 0.2,  # the head has learned the given labels already
    "last_share": 0.9,
    "batch_size": BATCH,
    "optimizer": "adamw",
    "learning_rate": 1e-5,
    "weight_decay": 0.05,
    "warmup": 0.1,
    "view": "strong",
    "shift": 0.125,
    "operations": 1,
    "magnitude": 0.5,
    "cutout": 0.25,
}


def _keep_statistics(norm: nn.Module, _: object) -> None:
    """The head was fitted to the pretrained BatchNorm statistics, and small batches would only disturb them."""
    norm.training = False


def train_whole(
    model: Classifier,
    files: list[Path],
    reading: Reading,
    features: Tensor,
    labels: Tensor,
    classes: list[str],
    *,
    seed: int,
    steps: int,
    flip: bool,
    colour: bool,
) -> tuple[Classifier, Comparison]:
    """The network to deliver, and the evidence for it. Its rival is the frozen network with the labels alone."""
    learner = Learner(features, labels, seed)
    folds, side = learner.folds(FOLDS), model.shape[-1]
    rows = training_rows(labels, learner.pool, POOL_BYTES // (3 * side**2), seed)
    images = torch.empty(len(rows), 3, side, side, dtype=torch.uint8)
    with progress_bar("Reading", len(rows)) as bar:
        pictures = read_ahead(lambda row: read_picture(files[row], side, reading=reading), rows.tolist())
        for place, picture in enumerate(pictures):
            images[place] = as_batch([picture])[0]
            bar.update()
    chosen = {"images": steps * BATCH, "seed": seed, "flip": flip, "colour": colour}
    runtime = Runtime(model.device, model.half_precision)  # a run is too short to repay compiling

    def train(known: Tensor) -> Classifier:
        set_head(model, learner.with_pool(known), classes)
        kept = known[rows] == labels[rows]
        data = TrainingData(images[kept], known[rows][kept], tuple(classes))
        with model.lent() as start, progress_bar("Fine-tuning", steps * BATCH) as bar:
            own = {"backbone": start, "labels": int((known != UNLABELED).sum())}
            settings = recipe("reliamatch-plus", "cpu", "own", **FINETUNING | chosen | own)
            loop = Loop(data, settings, runtime=runtime, on_progress=lambda now: bar.update(now.images - bar.n))
            for module in loop.trainer.model.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    module.register_forward_pre_hook(_keep_statistics)
            return loop.finish()

    def trial(known: Tensor, held: Tensor) -> Tensor:
        tuned = train(known)
        return get_head(tuned).logits(tuned.embed(images[torch.isin(rows, held)])[0].cpu())

    comparison = Comparison(learner.test(learner.labels_only, folds), cross_validate(trial, labels, folds))
    delivered = train(labels) if comparison.rival_wins else model
    head = get_head(delivered) if comparison.rival_wins else learner.labels_only(labels)
    set_head(delivered, head.scaled(comparison.delivered.sharpness), classes)
    return delivered, comparison
