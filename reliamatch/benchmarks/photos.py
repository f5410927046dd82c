"""Accuracy and speed of `reliamatch fit`. `python -m reliamatch.benchmarks.photos --help` lists the parts."""

import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import timm
import torch
import torch.nn.functional as F
import torchvision
import typer
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier
from torch import Tensor

from reliamatch import photos
from reliamatch.data.training import UNLABELED
from reliamatch.experiments.provenance import commit, peak_memory_mib, processor
from reliamatch.photos.heads import train_head
from reliamatch.photos.network import MAX_DEFAULT_SIDE, Network
from reliamatch.photos.scanning import file_contents, open_cache, scan
from reliamatch.photos.training import Learner, train_frozen
from reliamatch.photos.verdicts import Exemplars, judge
from reliamatch.runtime import Runtime
from reliamatch.storage import write_atomically

app = typer.Typer(add_completion=False, help=__doc__)
Data = Annotated[Path, typer.Option(help="For torchvision's data sets, their image folders and features.")]
DATA, OUT = Path("data"), Path("paper_results/photos")

SOURCES = {"cifar10": torchvision.datasets.CIFAR10, "fashion-mnist": torchvision.datasets.FashionMNIST}
Part = tuple[str, range]
# The data set, the images that labels and pools are drawn from, and those that models are scored on.
SPLITS: dict[str, tuple[str, Part, Part]] = {
    "tuning": ("cifar10", ("train", range(9000)), ("train", range(9000, 12_000))),
    "cifar10": ("cifar10", ("train", range(20_000, 30_000)), ("test", range(10_000))),
    "fashion-mnist": ("fashion-mnist", ("train", range(10_000)), ("test", range(10_000))),
}
SIDE = 112


class Case(NamedTuple):
    labels: list[int]  # of each known class
    pool: list[int]  # of each class, the unknown ones last


CASES = {
    "balanced": Case([4] * 10, [800] * 10),
    "long-tailed": Case([10] * 10, [round(800 * 20 ** (-rank / 9)) for rank in range(10)]),
    "unknown-classes": Case([4] * 8, [800] * 10),
}


def self_training(features: Tensor, labels: Tensor, test: Tensor, *, unit: bool, c: float, threshold: float) -> Any:
    scale = F.normalize if unit else torch.clone
    model = SelfTrainingClassifier(LogisticRegression(C=c), threshold=threshold)
    return model.fit(scale(features).numpy(), labels.numpy()).predict(scale(test).numpy())


def label_spreading(features: Tensor, labels: Tensor, test: Tensor, *, neighbours: int, alpha: float) -> Any:
    model = LabelSpreading("knn", n_neighbors=neighbours, alpha=alpha)
    return model.fit(F.normalize(features).numpy(), labels.numpy()).predict(F.normalize(test).numpy())


# The first of each has scikit-learn's default settings.
RIVALS: dict[str, list[partial]] = {
    "SelfTraining": [
        partial(self_training, unit=unit, c=c, threshold=threshold)
        for unit, c, thresholds in [
            (False, 1, (0.75, 0.95)),
            (False, 0.01, (0.75, 0.5)),
            (True, 10, (0.75, 0.5)),
            (True, 100, (0.75, 0.9)),
        ]
        for threshold in thresholds
    ],
    "LabelSpreading": [
        partial(label_spreading, neighbours=neighbours, alpha=alpha)
        for neighbours, alpha in [(7, 0.2), (7, 0.9), (20, 0.2), (20, 0.8), (20, 0.95), (50, 0.8)]
    ],
}


def embedded(data: Path, dataset: str, part: Part, side: int = SIDE) -> tuple[Tensor, Tensor]:
    """Write images as a folder of PNG files, and embed them as `fit` does. Returns features and true labels."""
    source = SOURCES[dataset](data, train=part[0] == "train", download=True)
    folder, names = data / "photos" / dataset / part[0], [f"{row:05}.png" for row in part[1]]
    folder.mkdir(parents=True, exist_ok=True)
    for row, name in zip(part[1], names, strict=True):
        if not (folder / name).exists():
            source[row][0].save(folder / name)
    found = scan(folder, names, Network.open(photos.BACKBONE, side, Runtime.detect("cpu")), data / "photos" / "cache")
    assert not found.unreadable, found.unreadable
    return found.features, torch.as_tensor(source.targets)[list(part[1])]


class Draw:
    """One seed's labels and pool. The seed also decides which classes are rare or unknown."""

    def __init__(self, case: Case, seed: int, source: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor]) -> None:
        random, self.known = np.random.default_rng(seed), len(case.labels)
        rank = torch.from_numpy(random.permutation(len(case.pool)))
        truth, test_truth = rank[source[1]], rank[test[1]]
        rows, labels = [], []
        for label, size in enumerate(case.pool):
            given = case.labels[label] if label < self.known else 0
            members = random.permutation(np.flatnonzero(truth == label))[: given + size].tolist()
            rows += members
            labels += [label] * given + [UNLABELED] * (len(members) - given)
        self.features, self.labels, self.truth = source[0][rows], torch.tensor(labels), truth[rows]
        self.test, self.test_truth = test[0][test_truth < self.known], test_truth[test_truth < self.known]
        self.shares = np.array(case.pool[: self.known]) / sum(case.pool[: self.known])

    def errors(self, predicted: Any) -> dict[str, float]:
        """`error` weighs the known classes as the pool does, and `balanced_error` weighs them alike."""
        wrong = (torch.as_tensor(predicted) != self.test_truth).double()
        by_class = 100 * (self.test_truth.bincount(wrong) / self.test_truth.bincount()).numpy()
        return {"error": by_class @ self.shares, "balanced_error": by_class.mean()}

    def rival(self, method: partial) -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore"):
            return {"settings": str(method.keywords)} | self.errors(method(self.features, self.labels, self.test))

    def ours(self, seed: int) -> Iterator[dict[str, Any]]:
        """What `fit` delivers, then its parts, then the bound that only the pool's true labels can reach."""
        head, comparison = train_frozen(self.features, self.labels, seed)
        exemplars = Exemplars.choose(head, self.features, self.labels, seed)
        pool, given = self.labels == UNLABELED, self.labels != UNLABELED
        judged = judge(head, exemplars, self.features[pool], list(map(str, range(self.known))))
        accepted, truth = (judged["status"] == "accepted").to_numpy(), self.truth[pool].numpy()
        right, unknown = judged["label"].astype(int).to_numpy() == truth, truth >= self.known
        yield self.errors(head.logits(self.test).argmax(dim=1)) | {
            "method": "reliamatch fit",
            "settings": "with the pool" if comparison.rival_wins else "labels only",
            "accepted": 100 * accepted.mean(),
            "accepted_right": 100 * right[accepted].mean(),
            "unknown_accepted": 100 * accepted[unknown].mean() if unknown.any() else None,
        }
        learner, known = Learner(self.features, self.labels, seed), self.truth < self.known
        for name, part in {
            "labels only": learner.labels_only(self.labels),
            "projection only": train_head(self.features[given], self.labels[given], seed, learner.projection),
            "all labels": train_head(self.features[known], self.truth[known], seed),
        }.items():
            yield {"method": name} | self.errors(part.logits(self.test).argmax(dim=1))


def draws(data: Path, split: str, seeds: range) -> Iterator[tuple[dict[str, Any], Draw]]:
    dataset, *parts = SPLITS[split]
    source, test = (embedded(data, dataset, part) for part in parts)
    for name, case in CASES.items():
        for seed in seeds:
            yield {"dataset": dataset, "case": name, "seed": seed, "image_size": SIDE}, Draw(case, seed, source, test)


def record(path: Path, rows: list[dict[str, Any]], by: list[str], values: list[str]) -> None:
    """Save the rows with their provenance, and print their means."""
    where = {"backbone": photos.BACKBONE, "processor": processor(), "threads": torch.get_num_threads()}
    table = pd.DataFrame(rows).assign(**where, bfloat16=Runtime.detect("cpu").half_precision, commit=commit())
    write_atomically(path, table.round(3).to_csv(index=False))
    print(table.groupby(by, sort=False)[values].agg(["mean", "std"]).round(2).to_string())


@app.command()
def tune_rivals(data: Data = DATA, out: Path = OUT) -> None:
    """Try scikit-learn's settings on the tuning images. `accuracy` takes the best for each case."""
    rows = [
        facts | {"method": name} | draw.rival(method)
        for facts, draw in draws(data, "tuning", range(100, 103))
        for name, methods in RIVALS.items()
        for method in methods
    ]
    record(out / "rival_tuning.csv", rows, ["case", "method", "settings"], ["error"])


@app.command()
def accuracy(dataset: str, data: Data = DATA, out: Path = OUT) -> None:
    """Every method on the same features of cifar10 or fashion-mnist: three kinds of pool, five seeds."""
    tuned = pd.read_csv(out / "rival_tuning.csv").groupby(["case", "method", "settings"])["error"].mean()
    rows = []
    for facts, draw in draws(data, dataset, range(5)):
        rows += [facts | {"method": row["method"]} | row for row in draw.ours(facts["seed"])]
        for name, methods in RIVALS.items():
            best = next(method for method in methods if str(method.keywords) == tuned[facts["case"], name].idxmin())
            for kind, method in ("default", methods[0]), ("tuned", best):
                rows.append(facts | {"method": f"{name}, {kind}"} | draw.rival(method))
    record(out / f"{dataset}.csv", rows, ["case", "method"], ["error", "balanced_error"])


@app.command()
def many_labels(data: Data = DATA, out: Path = OUT) -> None:
    """CIFAR-10 with 4,000 labels and about 4,000 unlabeled images, on the pretrained backbone at its default size."""
    parts = ("train", range(20_000, 28_000)), SPLITS["cifar10"][2]
    source, test = (embedded(data, "cifar10", part, MAX_DEFAULT_SIDE) for part in parts)
    rows = [
        {"seed": seed, "image_size": MAX_DEFAULT_SIDE, "method": row["method"]} | row
        for seed in range(5)
        for row in Draw(Case([400] * 10, [500] * 10), seed, source, test).ours(seed)
    ]
    record(out / "cifar10_4000_pretrained.csv", rows, ["method"], ["error"])


def plain_script(folder: Path, model: Any, workers: int, half_precision: bool) -> Tensor:
    """Embedding as timm's documentation and torchvision's ImageFolder suggest it."""
    config = timm.data.resolve_data_config({"input_size": (3, MAX_DEFAULT_SIDE, MAX_DEFAULT_SIDE)}, model=model)
    images = torchvision.datasets.ImageFolder(folder, timm.data.create_transform(**config))
    with torch.inference_mode(), torch.autocast("cpu", enabled=half_precision):
        return torch.cat([model(x) for x, _ in torch.utils.data.DataLoader(images, 16, num_workers=workers)])


@app.command()
def embedding(data: Data = DATA, out: Path = OUT, images: int = 64, repeats: int = 5) -> None:
    """Read and embed 12-megapixel JPEG files with an empty cache. Loading the network is not timed."""
    folder, source = data / "photos" / "large", SOURCES["cifar10"](data, download=True)
    names = [f"camera/{number}.jpg" for number in range(images)]
    (folder / "camera").mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names):
        if not (folder / name).exists():  # with grain, so that a file is as large and as slow to decode as a camera's
            grain = np.random.default_rng(number).integers(-8, 9, (3000, 4000, 1), np.int16)
            pixels = np.asarray(source[number][0].resize((4000, 3000), Image.Resampling.BICUBIC)) + grain
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name, quality=92)
    assert len(list((folder / "camera").iterdir())) == images, f"{folder} holds files of a larger run"

    def ours(network: Network) -> None:
        with tempfile.TemporaryDirectory() as cache:
            scan(folder, names, network, cache)

    contenders: dict[str, Callable[[], Any]] = {}
    for half in sorted({False, Runtime.detect("cpu").half_precision}):
        network = Network.open(photos.BACKBONE, None, Runtime.detect("cpu", half_precision=half))
        precision, workers = "bfloat16" if half else "float32", torch.get_num_threads()
        contenders[f"timm + DataLoader, {precision}"] = partial(plain_script, folder, network.model, workers, half)
        contenders[f"reliamatch, {precision}"] = partial(ours, network)
    megabytes, rows = np.mean([(folder / name).stat().st_size for name in names]) / 10**6, []
    for repeat in range(repeats):
        for method, run in contenders.items():
            start = time.perf_counter()
            run()
            speed = {"images_per_second": images / (time.perf_counter() - start)}
            rows.append({"method": method, "repeat": repeat, "images": images, "file_megabytes": megabytes} | speed)
    record(out / "embedding.csv", rows, ["method"], ["images_per_second"])


def as_if_embedded(work: Path, count: int, features: Tensor, truth: Tensor) -> None:
    """A folder of `count` files with 300 labels, and a cache that holds a real feature vector plus noise for each.

    Embedding that many would take hours. `fit` reads the files' names and times, and decodes only its thumbnails.
    """
    paths = [f"{int(truth[row]) if row < 300 else f'unlabeled/{row // 1000}'}/{row}.bmp" for row in range(count)]
    for row, path in enumerate(paths):
        (work / "photos" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1, 1), row).save(work / "photos" / path)
    noise, network = torch.Generator().manual_seed(0), Network.open(photos.BACKBONE, SIDE, Runtime.detect("cpu"))
    with open_cache(work / "cache") as cache, cache:
        contents = file_contents(cache, work / "photos", paths, {})
        identity = network.identity
        for row, content in enumerate(contents.values()):
            vector = features[row % len(features)] + 0.5 * torch.randn(features.shape[1], generator=noise)
            cache.execute("INSERT INTO pictures VALUES (?, ?, ?, ?)", [identity, content, content, vector.numpy().data])


def timed_fit(work: Path, seed: int) -> dict[str, Any]:
    photos.fit(work / "photos", out=work / "result", image_size=SIDE, seed=seed, device="cpu", cache=work / "cache")
    return {"peak_mib": peak_memory_mib(Runtime.detect("cpu")).get("ram")}


@app.command()
def scale(images: int, data: Data = DATA, out: Path = OUT, seeds: int = 5) -> None:
    """The whole of `fit` in a new process, imports included, once every image is in the cache."""
    work, rows = data / "photos" / f"scale-{images}", []
    if not (work / "ready").exists():
        as_if_embedded(work, images, *embedded(data, "cifar10", SPLITS["cifar10"][1]))
        (work / "ready").touch()
    for seed in range(seeds):
        start = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            measured = process.submit(timed_fit, work, seed).result()
        rows.append({"images": images, "seed": seed, "seconds": time.perf_counter() - start} | measured)
    if rows:
        record(out / f"scale_{images}.csv", rows, ["images"], ["seconds", "peak_mib"])


if __name__ == "__main__":
    app()
