"""`--finetune`: train the whole network through the same loop, starting from the frozen network and its head."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reliamatch.data.training import UNLABELED, TrainingData
from reliamatch.loop import Loop
from reliamatch.photos.estimate import cross_validate
from reliamatch.photos.heads import PLUS, training_rows
from reliamatch.photos.network import Network
from reliamatch.photos.pictures import as_batch, read_ahead, read_picture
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
    network: Network,
    files: list[Path],
    features: Tensor,
    labels: Tensor,
    *,
    seed: int,
    steps: int,
    flip: bool,
    colour: bool,
) -> tuple[Network, Comparison]:
    """The network to deliver, and the evidence for it. Its rival is the frozen network with the labels alone."""
    learner = Learner(features, labels, seed)
    folds, classes = learner.folds(FOLDS), tuple(map(str, range(int(labels.max()) + 1)))
    rows = training_rows(labels, learner.pool, POOL_BYTES // (3 * network.side**2), seed)
    images = torch.empty(len(rows), 3, network.side, network.side, dtype=torch.uint8)
    with progress_bar("Reading", len(rows)) as bar:
        for place, picture in enumerate(read_ahead(lambda row: read_picture(files[row], network.side), rows.tolist())):
            images[place] = as_batch([picture])[0]
            bar.update()
    chosen = {"images": steps * BATCH, "seed": seed, "flip": flip, "colour": colour}
    runtime = replace(network.runtime, compile=False, graphs=False)  # a run is too short to repay compiling

    def train(known: Tensor) -> Network:
        tuned = replace(network, model=copy.deepcopy(network.model))
        tuned.set_head(learner.with_pool(known))
        kept = known[rows] == labels[rows]
        data = TrainingData(images[kept], known[rows][kept], classes)
        with tempfile.TemporaryDirectory() as start, progress_bar("Fine-tuning", steps * BATCH) as bar:
            tuned.save(Path(start), classes)
            own = {"backbone": f"local-dir:{start}", "labels": int((known != UNLABELED).sum())}
            settings = recipe("reliamatch-plus", "cpu", "own", **FINETUNING | chosen | own)
            loop = Loop(data, settings, runtime=runtime, on_progress=lambda now: bar.update(now.images - bar.n))
            for module in loop.trainer.model.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    module.register_forward_pre_hook(_keep_statistics)
            tuned.model.load_state_dict(loop.finish().backbone.state_dict())
        return tuned

    def trial(known: Tensor, held: Tensor) -> Tensor:
        tuned = train(known)
        batches = images[torch.isin(rows, held)].split(BATCH)
        return tuned.head.logits(torch.cat([tuned.embed(batch) for batch in batches]))

    comparison = Comparison(learner.test(learner.labels_only, folds), cross_validate(trial, labels, folds))
    delivered = train(labels) if comparison.rival_wins else network
    head = delivered.head if comparison.rival_wins else learner.labels_only(labels)
    delivered.set_head(head.scaled(comparison.delivered.sharpness))
    return delivered, comparison
