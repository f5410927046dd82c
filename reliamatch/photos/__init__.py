"""Your own images: `check` and `label` a folder, `fit` a model, and `predict` with, `evaluate` or `export` it.

They are imported on first use, so that `check` and the command line's help do not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reliamatch.photos.commands import evaluate, fit, predict
    from reliamatch.photos.inventory import check
    from reliamatch.photos.labeling import label
    from reliamatch.photos.onnx_export import export

__all__ = ["check", "evaluate", "export", "fit", "label", "predict"]

BACKBONE = "vit_small_patch14_dinov2.lvd142m"
FINETUNE_STEPS = 600
PRECISION = 0.9


def __getattr__(name: str) -> Any:
    if name in __all__:
        module = {"check": "inventory", "label": "labeling", "export": "onnx_export"}.get(name, "commands")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
