"""What a user asks for, through make, papermill, a notebook or the command line, checked before anything trains."""

import json
import os
import re
from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from reliamatch.config import Settings, Validated
from reliamatch.controls import control
from reliamatch.data.catalog import DATASETS
from reliamatch.engine.runtime import usable_devices
from reliamatch.engine.storage import check_format
from reliamatch.errors import ReliaMatchError, check_name
from reliamatch.experiments import LOCAL, SHIPPED, sources
from reliamatch.experiments.sources import project_path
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
NOT_CHANGES = {
    "method",
    "budget",
    "dataset",
    "seed",
    "options",
    "custom_filters",
    "custom_method",
    "edited_code",
    "data_digest",
}
WINNER_FORMAT = "reliamatch-tuning", 1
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
    score: Literal["test", "validation"] = "test"  # with validation, no run evaluates the test set

    trials: PositiveInt = 8  # for each method that is tuned
    space: dict[str, str] = Field(default_factory=dict)  # the ranges that tuning searches
    tuned: bool = False  # give each method the changes that won its tuning

    data: Path = Path("data")
    out: Path = LOCAL
    shipped: bool = False  # count the records that come with the checkout as done
    devices: tuple[str, ...] = ()
    workers: PositiveInt = 1  # on each device
    time_limit: PositiveFloat | None = None
    compile: bool = True
    tensorboard: bool = False
    sources: tuple[str, ...] = ()  # the files among `datasets`, `methods` and `method`, which are replaced by names

    def __init__(self, **values: Any) -> None:
        found = dict.fromkeys(values.get("sources", ()))
        loaded = {sources.LOADED.get(source) for source in found}  # in a copy, which reads nothing again

        def named(word: str, is_file: Callable[[str], bool]) -> str:
            if word in loaded or not is_file(word):
                return word
            found[source := str(project_path(word))] = None
            return sources.load(source)

        values["datasets"] = [named(word, _is_source) for word in _words(values.get("datasets", ()))]
        values["methods"] = [named(word, sources.is_code) for word in _words(values.get("methods", ()))]
        values["method"] = named(str(values.get("method", "reliamatch")), sources.is_code)
        super().__init__(**values | {"sources": tuple(found)})
        if len({sources.LOADED.get(source) for source in found}) < len(found):
            raise ReliaMatchError(f"Two of these have the same name: {', '.join(found)}. Rename one.")
        chosen = self.methods_or(self.method)
        for name in *self.settings, *self.space:
            if not any(self.about(method, {name: 0}) for method in (*chosen, "supervised")):
                raise ReliaMatchError(f"{name} applies to none of the methods {', '.join(chosen)}.")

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

    @property
    def error(self) -> str:
        """The field of a record, and the column of a frame, that is reported."""
        return f"{self.score}_error"

    def recipe(self, method: str, dataset: str, network: str = "wrn28_2", **changes: Any) -> Settings:
        """`reliamatch.recipe` at this budget, with SETTINGS and what TUNED adds. `supervised` is ReliaMatch's control.

        `network` is the paper's. A budget that has a backbone of its own replaces it.
        """
        budget, made = self.chosen_budget, "reliamatch" if method == "supervised" else method
        common = self.about(method, self.settings)
        if "rounds" in common and recipe(made, budget, dataset).rounds == 1:
            del common["rounds"]  # more rounds would add pseudo-labels to a method that has none, under its name
        tuned = self.winner(method, dataset, network)["changes"] if self.tuned else {}
        changes = {"backbone": BUDGETS[budget].get("backbone", network)} | common | tuned | changes
        options = {name.partition(".")[2]: changes.pop(name) for name in list(changes) if name.startswith("options.")}
        settings = recipe(made, budget, dataset, options=options | changes.pop("options", {}), **changes)
        return control(settings) if method == "supervised" else settings

    def about(self, method: str, changes: dict[str, Any]) -> dict[str, Any]:
        """Those that are for this method: the ones with its id, its own options, and the ones for every method."""
        own = {f"options.{name}" for name in recipe(method, self.chosen_budget).options}
        scoped = sorted(((*_scope(name), value) for name, value in changes.items()), key=lambda change: bool(change[0]))
        return {
            name: value
            for scope, name, value in scoped
            if scope == method or (not scope and (name in own or not name.startswith("options.")))
        }

    def winner_path(self, method: str, dataset: str, network: str = "wrn28_2") -> Path:
        untuned = self.model_copy(update={"tuned": False}).recipe(method, dataset, network)
        return self.folder / "tuning" / f"{method}-{untuned.run_id('')}.json"

    def winner(self, method: str, dataset: str, network: str = "wrn28_2") -> dict[str, Any]:
        """The `changes` that won this method's tuning, and the number of its `trials`."""
        path = self.winner_path(method, dataset, network)
        try:
            found = json.loads(path.read_bytes())
        except (OSError, ValueError):
            advice = "Run `make tune` with the same BUDGET, DATASETS, METHODS, SETTINGS and OUT."
            raise ReliaMatchError(f"{method} has not been tuned on {dataset}. {advice}") from None
        check_format(path, found.get("format"), *WINNER_FORMAT)
        return found

    def load_sources(self) -> None:
        """In a worker or a Slurm job, register the methods and data sets that came from files."""
        for source in set(self.sources) - sources.LOADED.keys():
            sources.load(source)

    def can_send(self, settings: Settings) -> bool:
        """Whether another process can train this run. What a notebook's cell defined cannot be sent to one."""
        own = {settings.custom_method and settings.method, settings.data_digest and settings.dataset} - {""}
        return not settings.custom_filters and own <= {sources.LOADED.get(source) for source in self.sources}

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
        return _changes(changes)

    @field_validator("space", mode="before")
    @classmethod
    def _ranges(cls, ranges: Any) -> dict[str, Any]:
        return _pairs(ranges)

    @field_validator("changes", mode="before")
    @classmethod
    def _known_changes(cls, variants: Any) -> list[dict[str, Any]]:
        return _variants(variants)

    @field_validator("filters", mode="before")
    @classmethod
    def _loaded_filters(cls, filters: Any) -> list[Any]:
        listed = filters if isinstance(filters, list | tuple) else str(filters).split(",")
        return [sources.defined(own, "filter") if isinstance(own, str) else own for own in listed]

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


def _words(names: Any) -> list[str]:
    """From a list, or from text with commas or spaces. The spaces in a path that exists are part of it."""
    if not isinstance(names, list | tuple):
        pieces = [piece.strip() for piece in str(names).split(",")]
        names = [word for piece in pieces for word in ([piece] if _is_source(piece) else piece.split())]
    return list(dict.fromkeys(map(str, names)))


def _is_source(word: str) -> bool:
    file = word.rpartition(":")[0] if sources.is_code(word) else word
    is_a_name = word in DATASETS and word not in sources.LOADED.values()
    return bool(word) and not is_a_name and os.path.exists(project_path(file))  # noqa: PTH110 (never raises)


def _pairs(changes: Any) -> dict[str, Any]:
    """From a dict, or from text such as "tau0=0.9, options.weight=2"."""
    if isinstance(changes, dict):
        return changes
    pairs = [word.partition("=") for word in re.sub(r"\s*=\s*", "=", str(changes)).replace(",", " ").split()]
    if not all(name and value for name, _, value in pairs):
        raise ReliaMatchError(f"{changes!r} should be changes to settings, such as 'tau0=0.9, rounds=3'.")
    return {name: value for name, _, value in pairs}


def _scope(name: str) -> tuple[str, str]:
    """A change's name is a setting or `options.NAME`, with perhaps the id of one method and a dot before it."""
    method, setting = re.fullmatch(r"(?:(.*?)\.)??((?:options\.)?[^.]*)", name).groups("")  # type: ignore[union-attr]
    if not setting.startswith("options."):
        check_name("setting", setting, [field for field in Settings.model_fields if field not in NOT_CHANGES])
    return method and check_name("method", method, methods()), setting


def checked_value(setting: str, value: Any) -> Any:
    """In the type of this setting or option."""
    if setting.startswith("options."):
        return Settings(options={setting: value}).options[setting]
    return getattr(Settings(**{setting: value}), setting)


def _changes(changes: Any) -> dict[str, Any]:
    return {name: checked_value(_scope(name)[1], value) for name, value in _pairs(changes).items()}


def _variants(variants: Any) -> list[dict[str, Any]]:
    """Several sets of changes. In text, semicolons part them."""
    if not isinstance(variants, list | tuple):
        variants = [variants] if isinstance(variants, dict) else filter(str.strip, str(variants).split(";"))
    return [_changes(variant) for variant in variants]
