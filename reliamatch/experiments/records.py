"""The versioned JSON record that each finished run leaves. Every published figure is read from these."""

import json
from pathlib import Path

from pydantic import BaseModel

from reliamatch.config import Settings
from reliamatch.engine.storage import check_format, format_stamp, write_atomically
from reliamatch.errors import ReliaMatchError

FORMAT = "reliamatch-record", 1


class Stage(BaseModel):
    """The pool images left after one filter."""

    name: str
    kept: list[int]  # by pseudo-label
    correct: list[int]  # those whose pseudo-label is the true one

    @property
    def precision(self) -> float | None:
        """In percent."""
        return 100 * sum(self.correct) / sum(self.kept) if any(self.kept) else None


class RoundRecord(BaseModel):
    number: int
    labeled: int
    images_trained: int
    validation_error: float
    thresholds: dict[str, float]
    stages: list[Stage]  # "pool", then each filter in order. The last one was admitted
    aligned: bool


class CurvePoint(BaseModel):
    round: int
    images: int
    seconds: float
    loss: float
    validation_error: float


class Environment(BaseModel):
    device: str  # "cpu", "mps" or the GPU's full name
    processor: str
    threads: int
    half_precision: bool
    compiled: bool
    graph_replayed: bool
    versions: dict[str, str]
    commit: str  # ends in "+" if the package's source had uncommitted changes


class Record(BaseModel):
    format: str = format_stamp(*FORMAT)
    id: str
    algorithm: int
    fingerprint: str
    settings: Settings
    classes: list[str]
    test_error: float | None  # in percent. A tuning run never looks at the test set
    validation_error: float
    best_round: int
    stopped: str
    images_trained: int
    seconds: float
    seconds_by_activity: dict[str, float]
    peak_memory_mib: dict[str, int]  # "ram" and "gpu", of the process that finished the run
    shared_device: bool = False  # other work ran on the device meanwhile, so `seconds` is no measure of speed
    finished: str
    environment: Environment
    rounds: list[RoundRecord]
    curve: list[CurvePoint]

    def save(self, out: Path) -> Path:
        path = record_path(out, self.settings, self.id)
        # One line for each field keeps a record short, and its head readable.
        fields = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in self.model_dump().items()]
        write_atomically(path, "{\n " + ",\n ".join(fields) + "\n}\n")
        return path


def run_name(settings: Settings, run_id: str) -> str:
    parts = [settings.dataset, settings.labels, settings.backbone, settings.method, f"seed{settings.seed}", run_id]
    return "".join(letter if letter.isalnum() or letter in "-_" else "_" for letter in "-".join(map(str, parts)))


def record_path(out: Path, settings: Settings, run_id: str) -> Path:
    return out / settings.budget / "records" / f"{run_name(settings, run_id)}.json"


def read_record(path: Path) -> Record:
    try:
        content = json.loads(path.read_bytes())
        check_format(path, content.get("format") if isinstance(content, dict) else None, *FORMAT)
        return Record.model_validate(content)
    except (OSError, ValueError) as error:
        raise ReliaMatchError(f"{path} is not a readable run record: {str(error).splitlines()[0]}") from error


def read_records(out: str | Path) -> list[Record]:
    """Every record under a results folder."""
    return [read_record(path) for path in sorted(Path(out).glob("*/records/*.json"))]
