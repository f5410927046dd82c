"""From names to settings: the budgets, and the two methods that this package is about."""

import importlib
import pkgutil
from collections.abc import Sequence
from typing import Any

from reliamatch import baselines
from reliamatch.config import Settings
from reliamatch.data.catalog import DATASETS
from reliamatch.errors import ReliaMatchError, check_name
from reliamatch.filters import Filter
from reliamatch.identity.own import describe, is_library_code
from reliamatch.identity.package import edits
from reliamatch.method import Method

# Changes to the defaults of `Settings`. docs/method.md has the paper's sources, and docs/tuning.md the others' trials.
BUDGETS: dict[str, dict[str, Any]] = {
    "paper": {"operation_chance": 0.5, "translation": 0.69},  # one operation on average, and up to 9 pixels of 32
    "short": {"images": 20_000_000, "rounds": 4, "first_round": 0.5, "last_round": 2},
    "cpu": {
        "backbone": "laptop_cnn",
        "images": 1_000_000,
        "batch_size": 128,
        "rounds": 3,
        "first_round": 1,
        "last_round": 2,
        "magnitude": 0.5,
        "cutout": 0,
        "curve_points": 12,
    },
    "demo": {
        "dataset": "digits",
        "backbone": "tiny_cnn",
        "images": 64_000,
        "batch_size": 64,
        "rounds": 5,
        "first_round": 1,
        "view": "weak",
        "operations": 1,
        "magnitude": 0.5,
        "cutout": 0.25,
        "curve_points": 20,
    },
    "frozen": {
        "features": "vit_small_patch14_dinov2.lvd142m",
        "backbone": "feature_head",
        "images": 102_400,
        "batch_size": 256,
        "rounds": 4,
        "first_round": 1,
        "view": "plain",
        "pool_view": "plain",
        "curve_points": 4,
    },
}
# What these networks were designed with, for every method. Muon is no default for others: it needs a normalization
# after each convolution, and with many filters its update costs more than the rest of the step.
WHITENING = {"optimizer": "muon", "schedule": "linear", "ema": 0.02, "test_view": "mirror"}
BY_NETWORK = {"laptop_cnn": WHITENING | {"batch_size": 256}, "sprint_cnn": WHITENING | {"batch_size": 1024}}
# With `pretrained`, unless an optimizer is chosen. SGD's large steps and Muon's rescaling would undo the pretraining.
PRETRAINED = {"optimizer": "adamw", "learning_rate": 1e-4, "head_rate": 30, "weight_decay": 0.05, "warmup": 0.1}
# And unless a learning rate is chosen. AdamW's steps ignore the weights' size, which differs tenfold between networks.
RELATIVE_RATE = 0.003

# reliamatch-plus: one schedule with no restart, and soft labels for the whole pool, drawn anew each round.
PLUS: dict[str, Any] = {
    "restart": False,
    "permanent": False,
    "feature_filter": False,
    "pseudo_label_filter": False,
    "soft_labels": 0.5,
    "prior_tolerance": 0.35,  # the labels' class shares are assumed only of a pool that plainly has them
    "class_weights": False,  # in a long-tailed pool they let rare classes grow into common ones
    "mixup": 1,
    "ema": 0.02,
    "optimizer": "muon",
    "schedule": "linear",
    "last_round": 1,
    "cutout": 0,
    "operation_chance": 1,
    "translation": 1,
}
PLUS_LONG = {"batch_size": 1024, "labeled_share": 0.2, "magnitude": 0.7, "pool_view": "mirror"}
PLUS_BRIEF = {"labeled_share": 0.3, "operations": 1, "first_round": 2}
PLUS_BY_BUDGET: dict[str, dict[str, Any]] = {
    "paper": PLUS_LONG | {"rounds": 150, "first_round": 5},
    "short": PLUS_LONG | {"rounds": 36, "first_round": 3},
    "cpu": PLUS_BRIEF | {"rounds": 6, "batch_size": 256},
    "demo": PLUS_BRIEF | {"rounds": 12},
    "frozen": PLUS_BRIEF | {"rounds": 8},
}


class ReliaMatch(Method):
    """The paper's method. It is the loop itself, so there is nothing to add."""

    id = "reliamatch"
    title = "ReliaMatch"


class ReliaMatchPlus(Method):
    """Our variant: the same loop and loss under other settings."""

    id = "reliamatch-plus"
    title = "ReliaMatch-plus (ours)"

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        return base.replace(**PLUS | {"pool_view": base.test_view} | PLUS_BY_BUDGET[base.budget])


def methods() -> dict[str, type[Method]]:
    """Every method by id: ours, those in `baselines`, and any subclass of `Method` that the user has defined."""
    for module in pkgutil.iter_modules(baselines.__path__):
        importlib.import_module(f"{baselines.__name__}.{module.name}")
    return dict(Method.registry)


def method_class(name: str) -> type[Method]:
    known = methods()
    return known[check_name("method", name, known)]


def title(method: str) -> str:
    """A method's name in tables."""
    return getattr(method_class(method), "title", method)


def recipe(method: str = "reliamatch", budget: str = "demo", dataset: str | None = None, **changes: Any) -> Settings:
    """The settings of a method at a budget on a data set. `changes` have the last word.

    Any `dataset` name other than a benchmark's is refused, except "own" for a user's images.
    """
    values = dict(BUDGETS[check_name("budget", budget, BUDGETS)])
    values |= BY_NETWORK.get(changes.get("backbone", values.get("backbone", "")), {})
    dataset = dataset or values.get("dataset", "cifar10")
    if dataset != "own":
        known = DATASETS[check_name("data set", dataset, DATASETS)]
        values |= {"labels": known.labels, "flip": known.flip, "shift": known.shift, "data_digest": known.digest}
    options = changes.pop("options", {})
    values |= changes | {"method": method, "budget": budget, "dataset": dataset}
    base = Settings(**values)
    if budget == "paper":  # the first round is 750 epochs of the labels, as the default is of CIFAR-10's
        base = base.replace(first_round=round(Settings().first_round * base.labels / Settings().labels, 4))
    settings = method_class(method).configure(base)
    if base.pretrained and "optimizer" not in changes:
        settings = settings.replace(**PRETRAINED, relative_rate=0 if "learning_rate" in changes else RELATIVE_RATE)
    settings = settings.replace(**changes)
    for name in options:
        check_name(f"option of {method}", name, settings.options)
    return settings.replace(options=settings.options | options)


def with_own_code(settings: Settings, filters: Sequence[Filter] = ()) -> Settings:
    """Make the user's own filters and method, and any edit to the package's training code, part of the identity."""
    own = tuple(map(describe, filters))
    if settings.custom_filters and not own:
        raise ReliaMatchError(f"These settings need the filters {', '.join(settings.custom_filters)}: pass them too.")
    method = method_class(settings.method)
    custom = "" if is_library_code(method) else describe(method)
    return settings.replace(custom_filters=own, custom_method=custom, edited_code=edits(method))
