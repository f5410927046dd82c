"""The run that a method has to beat: the same training, with labeled images in the place of the unlabeled ones."""

from typing import get_args

from reliamatch.config import FilterSettings, Settings, View
from reliamatch.engine.trainer import images_per_step
from reliamatch.recipes import method_class, recipe

# The settings that say how the pool is used. A control keeps every other one, also any that is added later.
ABOUT_THE_POOL = {
    *FilterSettings.model_fields,
    *("method", "options", "custom_method", "edited_code", "unlabeled_batch", "pool_imbalance"),
    *("rounds", "first_round", "last_round", "restart", "permanent", "soft_labels", "class_weights", "labeled_share"),
}
# The settings of a strong view. Where there is none they are dropped too, so that more methods share one control.
STRONG = {"operations", "operation_chance", "translation", "magnitude", "colour", "cutout"}


def strongest_view(settings: Settings) -> View:
    """Among those that the method trains on, labeled or not."""
    return max((settings.view, *method_class(settings.method).views), key=get_args(View).index)


def control(settings: Settings) -> Settings:
    """The `supervised` run with the method's network, optimizer, schedule, weight average, mixup and strongest view.

    It takes as many steps as the method, each on as many images. It never restarts, since it has nothing to relabel.
    """
    view = strongest_view(settings)
    batch_size = images_per_step(settings, method_class(settings.method))
    kept = settings.model_dump(exclude=ABOUT_THE_POOL | (set() if view == "strong" else STRONG))
    kept.update(view=view, batch_size=batch_size, dataset="own")  # its data set need not be at hand
    return recipe("supervised", **kept).replace(dataset=settings.dataset)


def augmentation(settings: Settings) -> str:
    """The strongest view and mixup, in a few words for a table's cell."""
    view = strongest_view(settings)
    weak, strong = view != "plain", view == "strong"
    used = {
        "crop": weak and settings.shift,
        "flip": weak and settings.flip,
        f"{settings.operations} random op{'s' * (settings.operations > 1)}": strong and settings.operations,
        f"each with chance {settings.operation_chance:g}": strong and settings.operation_chance < 1,
        "Cutout": strong and settings.cutout,
        f"mixup {settings.mixup:g}": settings.mixup,
    }
    return ", ".join(name for name, on in used.items() if on) or "none"
