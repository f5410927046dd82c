"""An independent implementation of ReliaMatch (Jiang et al., 2023), with the experiments that test it.

Names are imported on first use, so that `reliamatch --help` does not wait for torch.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "arrays": ["fit"],
    "engine.classifier": ["Classifier", "load_model"],
    "config": ["FilterSettings", "Settings"],
    "data.benchmarks": ["Benchmark", "load_benchmark"],
    "data.training": ["TrainingData"],
    "engine.batches": ["LabeledSet"],
    "errors": ["ReliaMatchError", "TimeLimit"],
    "experiments.records": ["Record", "read_records"],
    "experiments.run": ["run"],
    "extras": ["select", "transfer"],
    "fewlabels": ["FewLabelClassifier"],
    "filters": ["Evidence", "Selection"],
    "loop": ["Loop", "observe"],
    "method": ["Batch", "Method", "Network"],
    "own_data": ["register_dataset"],
    "recipes": ["methods", "recipe"],
    "engine.runtime": ["Runtime"],
}
_MODULES = ["augment", "backbones", "filters", "loop", "photos"]
__all__ = sorted([*_MODULES, *(name for names in _EXPORTS.values() for name in names)])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
