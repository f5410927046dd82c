"""Which of the report's runs have no record yet, and what they would cost on the hardware that timed the others."""

import csv
import math
from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path

from reliamatch.config import Settings
from reliamatch.experiments.cost import duration, estimate
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.records import Record
from reliamatch.experiments.results import Results, key
from reliamatch.experiments.tables import hardware
from reliamatch.experiments.targets import REPORT, runs


def remaining(results: Results, budgets: tuple[str, ...], benchmarks: Path) -> list[dict[str, str]]:
    """A row for each part of the report, then their sum. A run counts in the first part that needs it."""
    cells = [{"Runs for": title} for title in [*(title for title, *_ in REPORT), "All"]]
    for budget in budgets:
        asked, timed, seen = Parameters(budget=budget), _timed(results, budget), dict[str, Settings]()
        device = hardware(timed[0])[0] if timed else ""
        heading = f"Left at {budget}" + f" ({device})" * bool(device)
        left = partial(_left, results, timed, _step_rates(benchmarks, device))
        for row, (_, target, methods) in zip(cells, REPORT, strict=False):
            needed = runs([target], asked.replace(methods=methods))
            new = {name: settings for settings in needed if (name := key(settings)) not in seen}
            row[heading] = left(new.values()) if new else "the same runs as above"
            seen |= new
        cells[-1][heading] = left(seen.values())
    return cells


def _timed(results: Results, budget: str) -> list[Record]:
    """From the hardware that has timed most runs of this budget's kind: the paper's networks, or the small one."""
    alike = ("cpu",) if budget == "cpu" else ("short", "paper")
    timed = [record for record in results if record.settings.budget in alike and not record.shared_device]
    most = [machine for machine, _ in Counter(map(hardware, timed)).most_common(1)]
    return [record for record in timed if hardware(record) in most]


def _step_rates(benchmarks: Path, device: str) -> dict[str, float]:
    """Images a second in each network's supervised steps."""
    rows = csv.DictReader(benchmarks.read_text(encoding="utf-8").splitlines() if benchmarks.exists() else ())
    return {row["case"].split(", batch")[0]: float(row["images_per_second"]) for row in rows if row["device"] == device}


def _left(results: Results, timed: list[Record], rates: dict[str, float], needed: Collection[Settings]) -> str:
    missing = [settings for settings in needed if not results.find(settings)]
    seconds = [estimate(run, timed) or run.images / rates.get(run.backbone, math.inf) for run in missing]
    cost = f", {duration(sum(seconds))}" if all(seconds) else ", of unknown cost"
    return f"{len(missing)} of {len(needed)} runs{cost}" if missing else "none"
