"""A table for people, as Markdown and LaTeX, with its details as CSV. Whatever a cell holds stays text."""

import re
import textwrap
from collections.abc import Callable, Sequence

import pandas as pd
from scipy import stats

from reliamatch.controls import augmentation
from reliamatch.experiments.cost import duration
from reliamatch.experiments.results import changes_from_recipe, difference, spell
from reliamatch.recipes import recipe

ROW = ["data", "budget", "network", "row"]  # the columns that name a row of a table
NETWORKS = {"wrn28_2": "WRN-28-2", "cnn13": "CNN-13"}  # the paper's
NOT_RUN = "not run"
LATEX = {letter: "\\" + letter for letter in "&%$#_{}"} | {letter: f"{{{letter}}}" for letter in "[]*"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": "$<$", ">": "$>$", "±": r"$\pm$", "Π": r"$\Pi$", "Γ": r"$\Gamma$", "\n": " "}
# What a budget can change in the paper's recipe, in a caption's words.
DEPARTURES = {
    "network": {"backbone"},
    "length": {"images"},
    "rounds": {"rounds", "first_round", "last_round"},
    "optimizer": {"optimizer", "learning_rate", "schedule", "ema"},
    "batch": {"batch_size"},
    "augmentation": {"view", "operations", "operation_chance", "translation", "magnitude", "cutout", "mixup"},
    "mirrored test views": {"test_view"},
}


class Table:
    """`cells` are text. With `runs`, they are indexed by `ROW`, and the caption and the CSV describe those runs.

    The lowest value of the column `best` is bold, within each data set and budget. `unranked` rows take no part.
    `row` heads the column of the rows' names.
    """

    def __init__(
        self,
        title: str,
        cells: pd.DataFrame,
        runs: pd.DataFrame | None = None,
        *,
        row: str = "Method",
        best: str | None = None,
        unranked: Sequence[str] = (),
        notes: Sequence[str] = (),
    ) -> None:
        self.title, self.notes, self.runs = title, list(notes), runs
        self.caption = "" if runs is None else caption(runs)
        self.bold = pd.Series(False, range(len(cells)))
        self.best, self.cells = best, cells.astype(str).reset_index(drop=runs is None)
        if runs is not None:
            if best:
                values = self.cells[best].str.extract(r"^([\d.]+)")[0].astype(float).mask(self.cells.row.isin(unranked))
                groups = values.groupby([self.cells.data, self.cells.budget])
                self.bold = (values == groups.transform("min")) & (groups.transform("count") > 1)
            varies = {name: runs[name].nunique() > 1 for name in ("data", "budget")}
            varies["network"] = runs.groupby("budget").network.nunique().max() > 1
            varies |= {name: (cells[name] != "-").any() for name in cells}
            self.cells = self.cells.drop(columns=[name for name in varies if not varies[name]])
            self.cells = self.cells.rename(columns={name: name.title() for name in ROW} | {"row": row})

    def files(self, name: str) -> dict[str, str]:
        details = self.cells if self.runs is None else _details(self.runs)
        page = f"# {escape_markdown(self.title)}\n\n{self.markdown()}\n"
        return {f"{name}.md": page, f"{name}.csv": as_csv(details), f"{name}.tex": self.latex(name)}

    def markdown(self) -> str:
        """Without the title. The spaces inside a value do not break."""
        cells = self._written(
            lambda text: re.sub(
                r"(?<=\d) (?=seed)| (?=± |to [+-]\d|\([+-]\d)|(?<=±) |(?<=\d to) ", "\xa0", escape_markdown(text)
            ),
            "**{}**",
        )
        grid = cells.to_markdown(index=False, disable_numparse=True)
        texts = [grid, *map(escape_markdown, filter(None, [self.caption, *self.notes]))]
        return "\n\n".join(re.sub(r" {2,}", " ", re.sub(r"-{4,}", "---", text)) for text in texts)

    def latex(self, name: str) -> str:
        text = self._written(escape_latex, r"\textbf{{{}}}").to_latex(
            index=False, caption=escape_latex(f"{self.title}. {self.caption}"), label=f"tab:{name}", position="t"
        )
        notes = "".join(f"\\par\\smallskip{{\\raggedright\\footnotesize {escape_latex(n)}\\par}}\n" for n in self.notes)
        shrunk = r"\centering\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"  # if too wide
        text = text.replace("\\begin{tabular}", shrunk + "\n\\begin{tabular}")
        return "% Needs \\usepackage{booktabs, graphicx}\n" + text.replace(
            "\\end{tabular}\n", "\\end{tabular}}\n" + notes
        )

    def __repr__(self) -> str:
        grid = self.cells.to_markdown(index=False, tablefmt="simple", disable_numparse=True)
        return "\n\n".join([self.title, grid, *(textwrap.fill(text, 110) for text in (self.caption, *self.notes))])

    def _repr_markdown_(self) -> str:
        return f"**{escape_markdown(self.title)}**\n\n{self.markdown()}"

    def _written(self, escape: Callable[[str], str], bold: str) -> pd.DataFrame:
        cells = self.cells.map(escape)
        if self.best:
            cells[self.best] = cells[self.best].mask(self.bold, cells[self.best].map(bold.format))
        return cells.rename(columns=escape)


def caption(runs: pd.DataFrame) -> str:
    """The data, and for each budget its network, length, seeds and hardware, and where it leaves the paper's recipe."""
    sentences = [f"{runs.data.iloc[0]}."] if runs.data.nunique() == 1 else []
    for budget, part in runs.groupby("budget", sort=False):
        measured = part.dropna(subset="record")
        facts = [*part.network.unique(), f"{count(max(settings.images for settings in part.settings))} images a run"]
        if len(measured):
            *fewer, most = sorted(set(measured.groupby(ROW).seed.nunique()))
            seeds = listed([*map(str, fewer), seed_count(most)], "or")
            facts.append(f"{seeds} on {' and '.join(sorted(set(measured.device)))}")
        sentences.append(f"Budget {budget}: {', '.join(facts)}.")
        if words := _departures(str(budget), {settings.backbone for settings in part.settings}):
            sentences.append(f"It departs from the paper's recipe in {listed(words)}.")
    return " ".join(filter(None, [*sentences, *runs.attrs.get("remarks", ())]))


def _departures(budget: str, backbones: set[str]) -> list[str]:
    changed: set[str] = set()
    for name in backbones:  # a network can bring settings of its own
        paper = recipe(budget="paper", backbone=name if name in NETWORKS else "wrn28_2")
        changed |= difference(recipe(budget=budget, dataset="cifar10", backbone=name), paper).keys()
    return [word for word, names in DEPARTURES.items() if names & changed]


def seed_count(number: int) -> str:
    return f"{number} seed{'' if number == 1 else 's'}"


def listed(words: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def spread(values: pd.Series) -> str:
    """The mean ± the standard deviation. If some seeds have no value, it says how many do."""
    if not (found := values.count()):
        return NOT_RUN
    text = f"{values.mean():.2f}" if found == 1 else f"{values.mean():.2f} ± {values.std():.2f}"
    return text if found == len(values) else f"{text} ({found} of {len(values)} seeds)"


def interval(values: pd.Series) -> tuple[float, float]:
    """Student's 95% interval of the mean."""
    margin = stats.t.ppf(0.975, values.count() - 1) * values.sem()
    return values.mean() - margin, values.mean() + margin


def change(values: pd.Series) -> str:
    """The mean of differences, with its interval."""
    if not values.count():
        return NOT_RUN
    mean, low, high = (f"{round(value, 2) + 0:+.2f}" for value in (values.mean(), *interval(values)))
    return "0" if not values.any() else mean if values.count() == 1 else f"{mean} ({low} to {high})"


def timed(runs: pd.DataFrame) -> str:
    """The mean time of the runs that had their device to themselves. Different devices are never averaged."""
    means = runs.dropna(subset="seconds").groupby("device").seconds.mean()
    times = [
        duration(seconds) + (f" on {device}" if runs.device.nunique() > 1 else "") for device, seconds in means.items()
    ]
    return "; ".join(times) or ("not timed" if runs.record.count() else NOT_RUN)


def count(images: float) -> str:
    units = [(unit, size) for unit, size in ((" B", 1e9), (" M", 1e6), (" k", 1e3)) if images >= 0.9995 * size]
    return f"{images / units[0][1]:.3g}{units[0][0]}" if units else f"{images:.0f}"


def as_csv(table: pd.DataFrame) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets an apostrophe."""
    text = table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    return text.round(4).to_csv(index=False, lineterminator="\n", float_format="%.10g")


def escape_markdown(text: str) -> str:
    """Underscores inside words mean nothing to Markdown, and are left alone."""
    text = re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;")


def escape_latex(text: str) -> str:
    return text.translate(str.maketrans(LATEX))


def _details(runs: pd.DataFrame) -> pd.DataFrame:
    """The mean of each measurement. Times on different devices are never averaged."""
    runs = runs.assign(changes=[spell(changes_from_recipe(settings)) for settings in runs.settings])
    groups = runs.groupby([*ROW, "method", "dataset", "labels", "changes"], sort=False)
    details = groups[list(runs.select_dtypes(float))].mean()
    if "paper" in runs:
        details.insert(0, "published", groups.paper.first())
    details["seconds"] = details.seconds.where(groups.device.nunique() == 1)
    return details.assign(
        test_error_deviation=groups.test_error.std(),
        seeds=groups.record.count(),
        control_seeds=groups.control_error.count(),
        augmentation=groups.settings.agg(lambda each: augmentation(each.iloc[0])),
        device=groups.device.agg(lambda names: "; ".join(sorted(set(names.dropna()))) or NOT_RUN),
    ).reset_index()
