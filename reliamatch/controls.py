"""The run that a method has to beat: the labeled images only, with that method's augmentation."""

from typing import get_args

from reliamatch.config import Settings, View
from reliamatch.recipes import method_class, recipe

SHARED = ["labels", "seed", "backbone", "pretrained", "dropout", "images", "mixup"]
# The settings that act on each view. A control takes no others, so that many methods share one control.
ACTING: dict[View, list[str]] = {
    "plain": [],
    "weak": ["flip", "shift"],
    "strong": ["flip", "shift", "operations", "magnitude", "colour", "cutout"],
}


def strongest_view(settings: Settings) -> View:
    """Among those that the method trains on, labeled or not."""
    return max((settings.view, *method_class(settings.method).views), key=get_args(View).index)


def control(settings: Settings) -> Settings:
    """The `supervised` run with the same data, seed, network and budget, the strongest view and the same mixup."""
    view = strongest_view(settings)
    same = {name: getattr(settings, name) for name in SHARED + ACTING[view]}
    return recipe("supervised", settings.budget, settings.dataset, view=view, **same)


def augmentation(settings: Settings) -> str:
    """The strongest view and mixup, in a few words for a table's cell."""
    view = strongest_view(settings)
    weak, strong = view != "plain", view == "strong"
    used = {
        "crop": weak and settings.shift,
        "flip": weak and settings.flip,
        f"{settings.operations} random op{'s' * (settings.operations > 1)}": strong and settings.operations,
        "Cutout": strong and settings.cutout,
        f"mixup {settings.mixup:g}": settings.mixup,
    }
    return ", ".join(name for name, on in used.items() if on) or "none"
