"""Bring finished runs, and checkpoints of unfinished ones, from one results folder into another."""

from collections import Counter
from pathlib import Path

from filelock import Timeout

from reliamatch.engine import supervisor
from reliamatch.engine.storage import locked, write_atomically
from reliamatch.errors import ReliaMatchError
from reliamatch.experiments.records import read_records, record_path
from reliamatch.experiments.results import Results

NOT_TAKEN = "records not taken (another run of the same settings is there; --replace takes them)"
UNCOMMITTED = "records refused (their code was not committed: commit it, and train them again in a new OUT)"


def merge_records(
    source: Path, out: Path, replace: bool = False, budget: str | None = None, committed_only: bool = False
) -> Counter[str]:
    """A record that `out` has already is kept, unless `replace` is set. Stale runs and tuning runs are left behind."""
    if not source.is_dir():
        raise ReliaMatchError(f"{source} is not a folder.")
    theirs = [record for record in read_records(source) if budget in (None, record.settings.budget)]
    current, ours = list(Results(theirs)), Results.read(out)
    counts = Counter({"records left behind (stale, or without a test error)": len(theirs) - len(current)})
    for record in current:
        existing = ours.find(record.settings)
        if existing == record:
            counts["records already there"] += 1
        elif committed_only and not record.is_of_committed_code:
            counts[UNCOMMITTED] += 1
        elif existing and not replace:
            counts[NOT_TAKEN] += 1
        else:
            saved = record.save(out)
            if existing and (old := record_path(out, existing.settings, existing.id)) != saved:
                old.unlink(missing_ok=True)
            counts["records replaced" if existing else "records added"] += 1
    return counts


def merge_checkpoints(source: Path, out: Path) -> Counter[str]:
    """Of two checkpoints of one run, the one that is further on wins. A run that is training now is left alone."""
    counts: Counter[str] = Counter()
    finished = {record.id for record in Results.read(out)}
    for theirs in sorted(source.glob("*/checkpoints/[!.]*.safetensors")):
        ours = out / theirs.relative_to(source)
        try:
            with locked(ours.with_suffix(".lock"), wait=False):
                if theirs.stem not in finished and _step(theirs) > _step(ours):
                    write_atomically(ours, theirs.read_bytes())
                    counts["checkpoints added"] += 1
        except Timeout:
            counts["checkpoints not taken (the run is training now)"] += 1
    return counts


def summary(counts: Counter[str]) -> str:
    return "\n".join(f"{count} {what}" for what, count in sorted(counts.items()) if count) or "Nothing to merge."


def _step(checkpoint: Path) -> int:
    saved = supervisor.intact_checkpoint(checkpoint)
    return saved["trainer"]["step"] if saved else -1
