"""What a user asks for, through make, papermill, a notebook or the command line, checked before anything trains."""

import re
import runpy
from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from reliamatch.config import Settings, Validated
from reliamatch.controls import control
from reliamatch.data.benchmarks import DATASETS
from reliamatch.engine.runtime import usable_devices
from reliamatch.errors import ReliaMatchError, check_name
from reliamatch.experiments import CHECKOUT, LOCAL, SHIPPED
from reliamatch.recipes import BUDGETS, methods, recipe, with_own_code

# Settings that an ablation takes as parameters of their own.
SWITCHES = [
    "feature_filter",
    "pseudo_label_filter",
    "similarity_filter",
    "agreement_filter",
    "confidence_filter",
    "alpha",
    "tau0",
    "threshold",
]
NOT_CHANGES = {"method", "budget", "dataset", "seed", "options", "custom_filters", "custom_method", "edited_code"}
SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Parameters(Validated):
    """Each field is a notebook parameter and a make variable, in capitals. Empty means the table's own choice."""

    budget: str = "auto"
    seeds: PositiveInt | None = None  # a count, from seed 0
    datasets: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    settings: dict[str, Any] = Field(default_factory=dict)  # changes to every method

    method: str = "reliamatch"  # the one that an ablation changes
    changes: tuple[dict[str, Any], ...] = ()  # one ablation each
    filters: tuple[Callable[..., Any], ...] = ()  # a researcher's own, added to each ablation
    confidence_control: bool = True

    data: Path = Path("data")
    out: Path = LOCAL
    shipped: bool = False  # count the records that come with the checkout as done
    devices: tuple[str, ...] = ()
    workers: PositiveInt = 1  # on each device
    time_limit: PositiveFloat | None = None
    compile: bool = True

    @classmethod
    def of_notebook(cls, namespace: MutableMapping[str, Any]) -> Self:
        """Read a notebook's parameters from its globals, after papermill has injected its own.

        papermill only warns of a parameter that the notebook lacks, and would then run the wrong experiment. So the
        parameters cell ends with `_declared = dir()`, and a value that has appeared since is refused.
        """
        known, declared = (
            [name.upper() for name in (*cls.model_fields, *SWITCHES)],
            namespace.pop("_declared", namespace),
        )
        for name, value in namespace.items():
            if name not in declared and name[0] != "_" and isinstance(value, str | int | float | list | dict | None):
                check_name("parameter", name, [name for name in known if name in declared])
        values = {name.lower(): namespace[name] for name in known if namespace.get(name) not in (None, "")}
        switches = {name: values.pop(name) for name in SWITCHES if name in values}
        values["changes"] = [switches | changes for changes in _variants(values.get("changes", "")) or [{}]]
        for name in ("data", "out"):
            values[name] = project_path(str(values.get(name, cls.model_fields[name].default)))
        return cls(**values)

    @property
    def chosen_budget(self) -> str:
        return self.budget if self.budget != "auto" else "paper" if self.device_names[0].startswith("cuda") else "cpu"

    @property
    def seed_count(self) -> int:
        return self.seeds or (3 if self.chosen_budget == "cpu" else 5)

    @property
    def folder(self) -> Path:
        """Where this budget's tables and figures go."""
        return self.out / self.chosen_budget

    def datasets_or(self, *usual: str) -> tuple[str, ...]:
        """Those asked for, else the budget's own, else the experiment's `usual` ones."""
        own = BUDGETS[self.chosen_budget].get("dataset")
        return self.datasets or ((own,) if own else usual)

    def methods_or(self, *usual: str, every: Sequence[str] = ()) -> list[str]:
        """Those asked for, else the `usual` ones. "all" stands for `every`, or else for each method that there is."""
        return [
            method for name in self.methods or usual for method in ((every or methods()) if name == "all" else [name])
        ]

    def recipe(self, method: str, dataset: str, network: str = "wrn28_2", **changes: Any) -> Settings:
        """`reliamatch.recipe` at this budget, with SETTINGS. `supervised` gives ReliaMatch's control.

        `network` is the paper's. A budget that has a backbone of its own replaces it.
        """
        if method == "supervised":
            return control(self.recipe("reliamatch", dataset, network, **changes))
        budget, common = self.chosen_budget, dict(self.settings)
        if "rounds" in common and recipe(method, budget, dataset).rounds == 1:
            del common["rounds"]  # more rounds would add pseudo-labels to a method that has none, under its name
        changes = {"backbone": BUDGETS[budget].get("backbone", network)} | common | changes
        options = {name.partition(".")[2]: changes.pop(name) for name in list(changes) if name.startswith("options.")}
        return recipe(method, budget, dataset, options=options | changes.pop("options", {}), **changes)

    def with_code(self, settings: Settings) -> Settings:
        """With the fingerprints of the code that would train it now."""
        return with_own_code(settings, self.filters if settings.custom_filters else ())

    @property
    def budget_notice(self) -> str:
        fallen_back = self.budget == "auto" and self.chosen_budget == "cpu"
        return "With no CUDA GPU, this uses the cpu budget and not the paper's." if fallen_back else ""

    @property
    def device_names(self) -> tuple[str, ...]:
        """Those asked for, else every CUDA GPU, else MPS or the CPU."""
        return self.devices or usable_devices()

    @field_validator("budget", mode="before")
    @classmethod
    def _known_budget(cls, name: Any) -> str:
        return check_name("budget", name, ["auto", *BUDGETS])

    @field_validator("datasets", mode="before")
    @classmethod
    def _known_datasets(cls, names: Any) -> list[str]:
        return [check_name("data set", name, DATASETS) for name in _words(names)]

    @field_validator("methods", mode="before")
    @classmethod
    def _known_methods(cls, names: Any) -> list[str]:
        return [check_name("method", name, ["all", *methods()]) for name in _words(names)]

    @field_validator("method", mode="before")
    @classmethod
    def _known_method(cls, name: Any) -> str:
        return check_name("method", name, methods())

    @field_validator("devices", mode="before")
    @classmethod
    def _device_list(cls, names: Any) -> list[str]:
        return _words(names)

    @field_validator("settings", mode="before")
    @classmethod
    def _known_settings(cls, changes: Any) -> dict[str, Any]:
        checked = _changes(changes)
        if any(name.startswith("options.") for name in checked):
            raise ReliaMatchError("An option belongs to one method, so change it in an ablation of that method.")
        return checked

    @field_validator("changes", mode="before")
    @classmethod
    def _known_changes(cls, variants: Any) -> list[dict[str, Any]]:
        return _variants(variants)

    @field_validator("filters", mode="before")
    @classmethod
    def _loaded_filters(cls, filters: Any) -> list[Any]:
        return _functions(filters)

    @field_validator("time_limit", mode="before")
    @classmethod
    def _seconds(cls, limit: Any) -> Any:
        if not isinstance(limit, str):
            return limit
        if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", limit.strip())):
            raise ReliaMatchError(f"The time limit {limit!r} should look like 90s, 10m or 2h.")
        return float(found[1]) * SECONDS[found[2]]

    @field_validator("out")
    @classmethod
    def _not_shipped(cls, out: Path) -> Path:
        if out.resolve() == SHIPPED:
            raise ReliaMatchError(
                "paper_results holds the shipped records, so runs train elsewhere. "
                "Leave OUT as it is: SHIPPED=true reuses those records, and `make publish` adds yours to them."
            )
        return out


def project_path(path: str | Path) -> Path:
    """Inside a checkout, relative to its top: Jupyter starts in a notebook's folder, and make at the top."""
    return (CHECKOUT if Path.cwd().is_relative_to(CHECKOUT) else Path.cwd()) / Path(path).expanduser()


def _words(names: Any) -> list[str]:
    """From a list, or from text with commas or spaces."""
    words = names if isinstance(names, list | tuple) else str(names).replace(",", " ").split()
    return list(dict.fromkeys(words))


def _changes(changes: Any) -> dict[str, Any]:
    """Validated changes to settings, from a dict or from text such as "tau0=0.9, options.weight=2"."""
    if not isinstance(changes, dict):
        pairs = [word.partition("=") for word in _words(re.sub(r"\s*=\s*", "=", str(changes)))]
        if not all(name and value for name, _, value in pairs):
            raise ReliaMatchError(f"{changes!r} should be changes to settings, such as 'tau0=0.9, rounds=3'.")
        changes = {name: value for name, _, value in pairs}
    checked = {}
    for name, value in changes.items():
        if name.startswith("options."):
            checked[name] = Settings(options={name: value}).options[name]
        else:
            check_name("setting", name, [field for field in Settings.model_fields if field not in NOT_CHANGES])
            checked[name] = getattr(Settings(**{name: value}), name)
    return checked


def _variants(variants: Any) -> list[dict[str, Any]]:
    """Several sets of changes. In text, semicolons part them."""
    if not isinstance(variants, list | tuple):
        variants = [variants] if isinstance(variants, dict) else filter(str.strip, str(variants).split(";"))
    return [_changes(variant) for variant in variants]


def _functions(filters: Any) -> list[Any]:
    """Functions as they are, and those named as "file.py:function"."""
    found = []
    for own in filters if isinstance(filters, list | tuple) else str(filters).split(","):
        if isinstance(own, str):
            file, _, name = own.strip().rpartition(":")
            if not project_path(file).is_file():
                raise ReliaMatchError(f"The filter {own!r} should be FILE.py:FUNCTION, with a file that exists.")
            defined = runpy.run_path(str(project_path(file)), run_name="__main_filter__")
            own = defined[check_name("filter", name, (name for name in defined if callable(defined[name])))]
        found.append(own)
    return found
