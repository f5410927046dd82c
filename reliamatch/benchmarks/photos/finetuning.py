"""What fine-tuning gains over the frozen network, on images that neither has a label of."""

import time
from pathlib import Path

import numpy as np
import torch

from reliamatch import photos
from reliamatch.benchmarks.photos import draws
from reliamatch.benchmarks.photos.common import DATA, OUT, Data, record
from reliamatch.benchmarks.photos.sets import load, tile_numbers
from reliamatch.engine.runtime import Runtime
from reliamatch.fewlabels import FewLabelClassifier
from reliamatch.photos.finetuning import FineTuner, read_images, refit
from reliamatch.photos.network import open_pretrained
from reliamatch.photos.pictures import Reading


def finetuning(
    name: str,
    image_size: int = 224,
    steps: int = photos.FINETUNE_STEPS,
    images: int | None = None,
    seeds: int = 3,
    data: Data = DATA,
    out: Path = OUT,
) -> None:
    """Label half of a set, with whole tiles on one side, and score the rest. A seed is one run, without folds."""
    found, rows = load(name, data, image_size, images), []
    groups = tile_numbers(found.files) if name == "tiles" else np.arange(len(found.files))
    network = open_pretrained(photos.BACKBONE, image_size, Runtime.detect("cpu"))
    pictures, classes = read_images(found.files, image_size, Reading({})), list(map(str, np.unique(found.truth)))
    for seed in range(seeds):
        given, random = np.zeros(len(groups), bool), np.random.default_rng(seed)
        for label in np.unique(found.truth):
            members = random.permutation(np.unique(groups[found.truth == label]))
            given |= np.isin(groups, members[: (len(members) + 1) // 2])
        draw = draws.Draw(found.features, np.where(given, found.truth, -1), found.truth)
        fitted, start = FewLabelClassifier(random_state=seed).fit(*draw[:2], groups), time.process_time()
        options = {"seed": seed, "flip": name != "digits"}
        shown = pictures[torch.from_numpy(given)]
        tuner = FineTuner.of(network, shown, classes, data / "photos" / "cache", steps, **options)
        tuned = tuner.train(found.features[given], found.truth[given])
        cost = {"cpu_seconds": time.process_time() - start}
        vectors = tuned.embed(pictures)[0]
        predicted = refit(fitted, vectors.numpy(), draw.labels).logits(vectors).argmax(dim=1).numpy()
        tuner.clear()
        facts = {"set": name, "image_size": image_size, "labels": given.sum(), "pool": (~given).sum(), "seed": seed}
        rows.append(facts | {"method": "frozen"} | draw.errors(fitted.predict(found.features)))
        rows.append(facts | {"method": "fine-tuned", "steps": steps} | draw.errors(predicted) | cost)
        print(*rows[-2:], sep="\n", flush=True)
        record(out / "finetuning.csv", rows, replacing="set")
