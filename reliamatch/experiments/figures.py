"""Figures from records."""

import textwrap
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import seaborn
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from reliamatch.data.benchmarks import DATASETS
from reliamatch.experiments import published, style
from reliamatch.experiments.formats import Picture
from reliamatch.experiments.sheet import Line, Sheet, errors
from reliamatch.experiments.tables import NOT_RUN, count, hardware, percent, pooled_stages

TEST_ERROR, VALIDATION_ERROR = "Test error (%)", "Validation error (%)"


def errors_figure(sheet: Sheet) -> Picture:
    """Each row's seeds and their mean, beside its control and the paper's value."""
    groups = sheet.by_dataset()
    height = 1.7 + 0.3 * max(map(len, groups.values()))
    figure, axes = style.panels(len(groups), size=(7.5 if len(groups) == 1 else 5.5, height))
    networks = len({line.backbone for line in sheet.lines}) > 1
    marks: dict[str, dict[str, Any]] = {
        "Ours: mean": {"marker": "|", "color": style.BLUE, "markersize": 15, "markeredgewidth": 2.5},
        "Its control": {"marker": "x", "color": style.BLACK, "markersize": 6},
        "The paper": {"marker": "D", "color": style.PUBLISHED, "markersize": 6},
    }
    seed_mark: dict[str, Any] = {"marker": "o", "color": style.BLUE, "alpha": 0.45}
    legend = {"Ours: one seed": seed_mark}
    for axis, lines in zip(axes, groups.values(), strict=True):
        points = [(place, error) for place, line in enumerate(lines) for error in line.errors.values]
        seaborn.scatterplot(pd.DataFrame(points, columns=["y", "x"]), x="x", y="y", ax=axis, **seed_mark)
        for place, line in enumerate(lines):
            values = line.errors.mean, errors(line.controls.values()).mean, line.paper and line.paper.error
            for (name, mark), value in zip(marks.items(), values, strict=True):
                if value is not None:
                    axis.plot(value, place, **legend.setdefault(name, mark))
        names = [line.label + f", {line.backbone}" * networks + f" ({NOT_RUN})" * (not line.records) for line in lines]
        axis.set_yticks(range(len(lines)), map(_text, names))
        axis.set(title=lines[0].data, xlabel=TEST_ERROR, ylabel="", ylim=(len(lines) - 0.5, -0.5))
        axis.set_xlim(0, axis.get_xlim()[1] * 1.03)
    handles = [Line2D([], [], linestyle="", label=name, **mark) for name, mark in legend.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False)
    return _captioned(sheet.name, figure, sheet)


def label_counts(sheet: Sheet) -> Picture:
    """Figure 5."""
    groups = _with_runs(sheet)
    figure, axes = style.panels(len(groups), size=(6, 4))
    for axis, (dataset, lines) in zip(axes, groups.items(), strict=True):
        counts = sorted({line.settings.labels for line in lines})
        for index, method in enumerate(dict.fromkeys(line.settings.method for line in lines)):
            same = [line for line in lines if line.settings.method == method]
            points = [(line.settings.labels, error) for line in same for error in line.errors.values]
            if points:
                frame, look = pd.DataFrame(points, columns=["x", "y"]), _look(same[0], index)
                seaborn.lineplot(frame, x="x", y="y", errorbar="sd", err_style="bars", ax=axis, **look)
        axis.set(xscale="log", xlim=(counts[0] / 1.2, counts[-1] * 1.2), title=DATASETS[dataset].title)
        axis.set_xticks(counts, [f"{labels:,}" for labels in counts])
        axis.minorticks_off()
        _finish(axis, "Labeled images", f"{TEST_ERROR}, mean ± deviation")
    return _captioned(sheet.name, figure, sheet)


def curves(sheet: Sheet) -> Picture:
    """Figures 6 and 7, for each row's first seed. A curve breaks where a round ends."""
    groups = _with_runs(sheet)
    figure, axes = style.panels(2, len(groups), size=(5.5, 3.6))
    for pair, lines in zip(axes.reshape(-1, 2), groups.values(), strict=True):
        for axis, field, title in zip(pair, ("validation_error", "loss"), (VALIDATION_ERROR, "Loss"), strict=True):
            for index, line in enumerate(line for line in lines if line.records):
                seed, record = next(iter(line.records.items()))
                look = _look(line, index) | {"label": _text(f"{line.label}, seed {seed}"), "markersize": 3.5}
                for number, points in groupby(record.curve, lambda point: point.round):
                    x, y = zip(*((point.images, getattr(point, field)) for point in points), strict=True)
                    axis.plot(x, y, **look | ({} if number == 1 else {"label": None}))
                for past in record.rounds[:-1] if line.settings.restart and index == 0 else ():
                    named = "Restart" if past.number == 1 else None
                    axis.axvline(past.images_trained, color=style.BLACK, linestyle=":", linewidth=1, label=named)
            axis.set(title=lines[0].data)
            axis.set_xlim(left=0)
            axis.xaxis.set_major_formatter(FuncFormatter(lambda images, _: count(images)))
            _finish(axis, "Images trained", title)
    return _captioned(sheet.name, figure, sheet)


def compute(sheet: Sheet) -> Picture:
    """Error against images trained, with the published points, and against time on one device."""
    groups = _with_runs(sheet)
    figure, axes = style.panels(2, len(groups), size=(5.5, 4.2))
    for (by_images, by_time), (dataset, lines) in zip(axes.reshape(-1, 2), groups.items(), strict=True):
        timed = [record for line in lines for record in line.records.values() if not record.shared_device]
        devices = [hardware(record) for record in timed]
        device = max(devices, key=devices.count, default=None)  # times from different devices cannot be compared
        for index, line in enumerate(line for line in lines if line.records):
            look, first = _look(line, index), next(iter(line.records.values()))
            path = {"color": look["color"], "linewidth": 1.2}
            by_images.plot(*zip(*((p.images, p.validation_error) for p in first.curve), strict=True), **path)
            by_images.plot(first.images_trained, line.errors.mean, markersize=8, **look)
            for record in [r for r in line.records.values() if not r.shared_device and hardware(r) == device][:1]:
                start = record.seconds_by_activity.get("compiling", 0)
                x, y = zip(*((p.seconds - start, p.validation_error) for p in record.curve), strict=True)
                by_time.plot(x, y, markersize=3.5, linewidth=1.2, **look)
        _mark_published(by_images, dataset)
        _log_images(by_images)
        by_images.set(title=lines[0].data)
        by_time.set(title=f"On {device[0]}" if device else "")
        by_time.set_xlim(left=0)
        _finish(by_images, "Images trained", "Error (%)")
        _finish(by_time, "Seconds, compiling apart", VALIDATION_ERROR)
        worst = max(line.errors.mean or 0 for line in lines)
        for axis in by_images, by_time:  # a restart's spike would flatten the differences that matter
            axis.set_ylim(top=min(axis.get_ylim()[1], 2.5 * worst + 1))
    legend = "A curve is one seed's validation error, and a large mark is the mean test error."
    return _captioned(sheet.name, figure, replace(sheet, caption=f"{legend} {sheet.caption}"))


def across_budgets(name: str, lines: list[Line], caption: str) -> Picture:
    """The final test error of each method at each budget, with the published points."""
    figure, (axis,) = style.panels(size=(7.5, 4.7))
    for index, method in enumerate(dict.fromkeys(line.settings.method for line in lines)):
        same = sorted((line for line in lines if line.settings.method == method), key=lambda x: x.settings.images)
        x, y = [line.settings.images for line in same], [line.errors.mean for line in same]
        deviations = [line.errors.deviation or 0 for line in same]
        axis.errorbar(x, y, deviations, linestyle=":", markersize=7, **_look(same[0], index))
    _mark_published(axis, lines[0].settings.dataset)
    _log_images(axis)
    axis.set(title=lines[0].data)
    _finish(axis, "Images trained", f"{TEST_ERROR}, mean ± deviation")
    by_budget = [list(same) for _, same in groupby(lines, lambda line: line.settings.budget)]
    origins = [
        f"At {count(same[0].settings.images)} images: {same[0].backbone}, {_origin(same)}." for same in by_budget
    ]
    _write_caption(figure, " ".join([*origins, caption]))
    return Picture(name, figure)


def funnels(sheet: Sheet) -> Picture:
    """The pool after each filter of the first selection."""
    bars = [(line, stage) for line in sheet.measured for stage in pooled_stages(line, first=True)]
    figure, (axis,) = style.panels(size=(8.5, 1.9 + 0.26 * len(bars)))
    right = np.array([sum(stage.correct) / len(line.records) for line, stage in bars])
    kept = np.array([sum(stage.kept) / len(line.records) for line, stage in bars])
    places = np.cumsum([1 + 0.6 * (stage.name == "pool") for _, stage in bars])
    if bars:
        axis.barh(places, right, color=style.BLUE, label="Right pseudo-labels")
        wrong = axis.barh(places, kept - right, left=right, color=style.VERMILION, hatch="///", label="Wrong ones")
        axis.bar_label(wrong, [f"{percent(stage.precision)} right" for _, stage in bars], padding=3)
        names = [f"{_variant(sheet, line)}: pool" if s.name == "pool" else f"after {s.name}" for line, s in bars]
        axis.set_yticks(places, map(_text, names))
        axis.set(xlim=(0, 1.2 * kept.max()), ylim=(places[-1] + 1, places[0] - 1))
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
    axis.grid(axis="y", visible=False)
    axis.set(xlabel="Pool images in the first selection, mean over seeds")
    return _captioned(f"{sheet.name}-funnel", figure, sheet)


def admissions(sheet: Sheet) -> Picture:
    """Pseudo-labels by class in the first selection. One global threshold starves the hard classes."""
    groups = sheet.by_dataset([line for line in sheet.measured if pooled_stages(line, first=True)])
    height = 2.3 + 0.35 * max(map(len, groups.values()), default=0)
    figure, axes = style.panels(1, max(1, len(groups)), size=(9.5, height))
    for axis, lines in zip(axes, groups.values(), strict=False):
        classes = next(iter(lines[0].records.values())).classes
        counts = [np.array(pooled_stages(line, first=True)[-1].kept) / len(line.records) for line in lines]
        frame = pd.DataFrame(counts, [_text(line.label) for line in lines], [_text(name) for name in classes])
        scale = {"label": "Images"}
        seaborn.heatmap(frame, vmin=0, cmap="cividis", annot=len(classes) <= 20, fmt=".0f", cbar_kws=scale, ax=axis)
        axis.tick_params(axis="y", rotation=0)
        axis.set(title=f"{lines[0].data}: admitted in the first selection", xlabel="Pseudo-label")
    return _captioned(f"{sheet.name}-classes", figure, sheet)


def _mark_published(axis: Any, dataset: str) -> None:
    for point, marker in zip(published.POINTS, "*X", strict=True):
        if dataset in point.errors:
            look = {"color": style.PUBLISHED, "markersize": 11, "markeredgecolor": style.BLACK, "linestyle": ""}
            axis.plot(point.images, point.errors[dataset], marker=marker, label=f"Published: {point.label}", **look)


def _log_images(axis: Any) -> None:
    if axis.has_data():
        axis.set_xscale("log")
        axis.xaxis.set_major_formatter(FuncFormatter(lambda images, _: count(images)))
        axis.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.xaxis.set_minor_formatter(NullFormatter())


def _with_runs(sheet: Sheet) -> dict[str, list[Line]]:
    """A data set with no run gets no panel, unless that would leave none."""
    groups = sheet.by_dataset()
    return {name: groups[name] for name in sheet.by_dataset(sheet.measured)} or groups


def _variant(sheet: Sheet, line: Line) -> str:
    return line.label if len(sheet.by_dataset()) == 1 else f"{line.label} ({line.data})"


def _look(line: Line, index: int) -> dict[str, Any]:
    """A method keeps its colour and its marker in every figure."""
    method, known = line.settings.method, list(style.METHOD_COLOURS)
    others = [colour for colour in style.PALETTE if colour not in (*style.METHOD_COLOURS.values(), style.PUBLISHED)]
    marker = style.MARKERS[known.index(method) if method in known else len(known) + index % 3]
    colour = style.METHOD_COLOURS.get(method, others[index % len(others)])
    return {"color": colour, "marker": marker, "label": _text(line.label)}


def _finish(axis: Any, across: str, up: str) -> None:
    axis.set(xlabel=across, ylabel=up)
    axis.set_ylim(0, axis.get_ylim()[1] * 1.05)
    handles, labels = axis.get_legend_handles_labels()
    if axis.get_legend():
        axis.get_legend().remove()
    if handles and not axis.figure.legends:  # one for all panels, where it hides no data
        columns = int(axis.figure.get_figwidth() / 2.4)
        axis.figure.legend(handles, labels, loc="outside upper center", ncols=columns, frameon=False)
    elif not handles:
        axis.text(0.5, 0.5, NOT_RUN, transform=axis.transAxes, horizontalalignment="center")
        axis.set(xticks=[], yticks=[])


def _captioned(name: str, figure: Figure, sheet: Sheet) -> Picture:
    """A figure travels alone, so it names its budget, seeds and devices."""
    _write_caption(
        figure, f"{sheet.caption} Measured with {_origin(sheet.measured)}." if sheet.measured else sheet.caption
    )
    return Picture(name, figure)


def _origin(lines: list[Line]) -> str:
    counts = " or ".join(map(str, sorted({len(line.records) for line in lines})))
    places = (record.environment for line in lines for record in line.records.values())
    devices = {f"a CPU ({place.processor})" if place.device == "cpu" else place.device for place in places}
    return f"{counts} seed{'s' * (counts != '1')} on {' and '.join(sorted(devices))}"


def _write_caption(figure: Figure, caption: str) -> None:
    figure.supxlabel(textwrap.fill(caption.replace("$", r"\$"), int(15.5 * figure.get_figwidth())), fontsize=8)


def _text(label: str) -> str:
    """Matplotlib would read dollar signs as mathematics."""
    return textwrap.fill(label, 48).replace("$", r"\$")
