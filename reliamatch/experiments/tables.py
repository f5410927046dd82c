"""Tables from records. What the paper reports and what we measured never share a column."""

import statistics
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any

from reliamatch.controls import augmentation
from reliamatch.experiments.cost import duration, training_seconds
from reliamatch.experiments.formats import Table
from reliamatch.experiments.records import Record, Stage
from reliamatch.experiments.results import changes_from_recipe, spell
from reliamatch.experiments.sheet import Line, Sample, Sheet, errors
from reliamatch.recipes import method_class

NOT_RUN, NONE = "not run", "-"


def errors_table(sheet: Sheet) -> Table:
    """One row for each method or variant: the paper's error, ours, its control's, and what it cost."""
    target = sheet.target
    quotes = target.quotes and any(line.paper for line in sheet.lines)
    networks = len({line.backbone for line in sheet.lines}) > 1
    footnotes: dict[str, int] = {}

    def marked(text: str, note: str) -> str:
        return f"{text} ({footnotes.setdefault(note, len(footnotes) + 1)})" if note else text

    cells, values = [], []
    for line in sheet.lines:
        value = _values(line, sheet.against_full(line) if target.paired else None)
        paper = spread(*line.paper) if line.paper else NONE
        columns = {
            "Method": marked(line.label, method_class(line.settings.method).note),
            "Data": not sheet.data and line.data,
            "Network": networks and line.backbone,
            "Paper": quotes and paper,
            "Ours": spread(line.errors.mean, line.errors.deviation),
            "Seeds": str(len(line.records)),
            "Ours - paper": quotes and signed(value["difference"]),
            "Row - full method": target.paired and change(sheet.against_full(line)),
            **cost_cells(line),
        }
        cells.append({name: cell for name, cell in columns.items() if isinstance(cell, str)})
        values.append(value)
    legend = (
        "Test error in percent: mean ± standard deviation over seeds. "
        + "Differences from the full method are paired by seed, with a 95% interval. " * target.paired
        + "The control trains on the labeled images only, with the row's augmentation, budget and seeds. "
        "Images and time are for one run, compiling apart, and runs that shared their device are not timed. "
        f'"{NOT_RUN}" means that there is no record. A dash is a value that the paper lacks or the row cannot have.'
    )
    notes = [legend, *(f"({number}) {note}" for note, number in footnotes.items())]
    return Table(sheet.name, target.title, _caption(sheet), cells, values, notes)


def cost_cells(line: Line) -> dict[str, str]:
    """What makes a comparison fair: the control, the augmentation, and the compute."""
    if not line.records:
        return dict.fromkeys(["Control", "Augmentation", "Images", "Time", "Device"], NONE)
    control, times = errors(line.controls.values()), _times(line.records.values())
    partial = f" ({seeds(control)})" if 0 < len(line.controls) < len(line.records) else ""
    return {
        "Control": NONE if line.settings.method == "supervised" else spread(control.mean, control.deviation) + partial,
        "Augmentation": augmentation(line.settings),
        "Images": count(statistics.fmean(record.images_trained for record in line.records.values())),
        "Time": "; ".join("not timed (shared)" if time is None else duration(time) for time in times.values()),
        "Device": "; ".join(device for device, _ in times),
    }


def funnel(sheet: Sheet) -> Table:
    """What each filter removed in each run's first selection and in its later ones, and how right that was."""
    cells, values = [], []
    for line in sheet.measured:
        for rounds, first in (("first", True), ("later", False)):
            stages = pooled_stages(line, first)
            for previous, stage in pairwise(stages[:1] + stages):
                removed, lost = sum(previous.kept) - sum(stage.kept), sum(previous.correct) - sum(stage.correct)
                value: dict[str, Any] = {
                    "variant": line.label,
                    "dataset": line.settings.dataset,
                    "selections": rounds,
                    "filter": stage.name,
                    "kept": sum(stage.kept) / len(line.records),
                    "kept_precision": stage.precision,
                    "removed": removed / len(line.records),
                    "removed_precision": 100 * lost / removed if removed else None,
                }
                values.append(value)
                cells.append(
                    {"Variant": line.label}
                    | ({} if sheet.data else {"Data": line.data})
                    | {"Selections": rounds, "After": stage.name}
                    | {"Kept": f"{value['kept']:,.1f}", "Kept: right": percent(stage.precision)}
                    | {"Removed": f"{value['removed']:,.1f}", "Removed: right": percent(value["removed_precision"])}
                )
    legend = (
        "Pool images in one run, as a mean over seeds. Later selections are summed. A good filter removes "
        "pseudo-labels that are less often right than those it keeps."
    )
    return Table(f"{sheet.name}-funnel", "What each filter removed", _caption(sheet), cells, values, [legend])


def pooled_stages(line: Line, first: bool) -> list[Stage]:
    """The counts of a row's first selections, or of all its later ones, summed over seeds."""
    rounds = [past for record in line.records.values() for past in record.rounds if (past.number == 1) == first]
    return [
        Stage(name=same[0].name, kept=_summed(s.kept for s in same), correct=_summed(s.correct for s in same))
        for same in zip(*(past.stages for past in rounds if past.stages), strict=True)
    ]


def every_run(records: Iterable[Record]) -> list[dict[str, Any]]:
    """The rows of results.csv."""
    named = ["dataset", "labels", "backbone", "method", "budget", "feature_filter", "pseudo_label_filter", "seed"]
    rows = [
        {name: getattr(record.settings, name) for name in named}
        | {"changes": spell(changes_from_recipe(record.settings))}
        | {name: getattr(record, name) for name in ("test_error", "validation_error", "images_trained", "seconds")}
        | {"shared_device": record.shared_device, "device": record.environment.device}
        | {"commit": record.environment.commit, "id": record.id}
        for record in records
    ]
    order = ["budget", "dataset", "backbone", "labels", "method", "changes", "seed"]
    return sorted(rows, key=lambda row: [row[name] for name in order])


def spread(mean: float | None, deviation: float | None) -> str:
    return NOT_RUN if mean is None else f"{mean:.2f}" + ("" if deviation is None else f" ± {deviation:.2f}")


def signed(value: float | None) -> str:
    return NONE if value is None else f"{round(value, 2) + 0:+.2f}"


def change(sample: Sample) -> str:
    return signed(sample.mean) + (" ({} to {})".format(*map(signed, sample.interval)) if sample.interval else "")


def percent(value: float | None) -> str:
    return NONE if value is None else f"{value:.1f}%"


def seeds(sample: Sample) -> str:
    return f"{len(sample.values)} seed{'s' * (len(sample.values) != 1)}"


def count(images: float) -> str:
    for unit, size in ((" B", 1e9), (" M", 1e6), (" k", 1e3)):
        if images >= 0.9995 * size:
            return f"{images / size:.3g}{unit}"
    return f"{images:.0f}"


def hardware(record: Record) -> tuple[str, str]:
    """A name for people, and what else has to agree before two times are averaged."""
    where = record.environment
    if where.device != "cpu":
        return where.device, ""
    return f"cpu, {where.threads} thread{'s' * (where.threads > 1)}", where.processor


def _caption(sheet: Sheet) -> str:
    return f"{sheet.data}. {sheet.caption}" if sheet.data else sheet.caption


def _times(records: Collection[Record]) -> dict[tuple[str, str], float | None]:
    """The mean time on each device, of the runs that had it to themselves. None for a device that none had."""
    alone: dict[tuple[str, str], list[float]] = {}
    timed = {record.environment.device for record in records if not record.shared_device}
    for record in records:
        if not record.shared_device:
            alone.setdefault(hardware(record), []).append(training_seconds(record))
        elif record.environment.device not in timed:
            alone[record.environment.device, ""] = []
    return {device: Sample(times).mean for device, times in sorted(alone.items())}


def _values(line: Line, against_full: Sample | None) -> dict[str, Any]:
    settings, ours, paper, times = line.settings, line.errors, line.paper, _times(line.records.values())
    values = {
        "row": line.label,
        **{name: getattr(settings, name) for name in ("method", "dataset", "labels", "backbone", "budget")},
        "status": "measured" if line.records else NOT_RUN,
        "paper_error": paper and paper.error,
        "paper_deviation": paper and paper.deviation,
        "our_error": ours.mean,
        "our_deviation": ours.deviation,
        "seeds": len(ours.values),
        "difference": ours.mean - paper.error if paper and ours.mean is not None else None,
        "control_error": errors(line.controls.values()).mean,
        "control_seeds": len(line.controls),
        "augmentation": augmentation(settings),
        "images_trained": Sample([record.images_trained for record in line.records.values()]).mean,
        "seconds": next(iter(times.values())) if len(times) == 1 else None,
        "device": "; ".join(device for device, _ in times),
    }
    if against_full is not None:
        low, high = against_full.interval or (None, None)
        values |= {"against_full": against_full.mean, "against_full_low": low, "against_full_high": high}
    return values


def _summed(counts: Iterable[list[int]]) -> list[int]:
    return [sum(column) for column in zip(*counts, strict=True)]
