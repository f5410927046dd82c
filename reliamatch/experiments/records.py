"""The versioned JSON record that each finished run leaves. Every published figure is read from these."""

import json
from pathlib import Path

from pydantic import BaseModel

from reliamatch.config import ALGORITHM_VERSION, Settings
from reliamatch.engine.storage import check_format, format_stamp, set_aside, write_atomically
from reliamatch.errors import DamagedFile, ReliaMatchError

FORMAT = "reliamatch-record", 1


class Stage(BaseModel):
    """The pool images left after one filter."""

    name: str
    kept: list[int]  # by pseudo-label
    correct: list[int]  # those whose pseudo-label is the true one
    unchecked: int = 0  # those that have no true label to compare with

    @property
    def precision(self) -> float | None:
        """In percent, of those that can be checked."""
        checked = sum(self.kept) - self.unchecked
        return 100 * sum(self.correct) / checked if checked else None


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

    @property
    def hardware(self) -> str:
        """Virtual machines give one name to CPUs with and without bfloat16, which differ in speed and rounding."""
        precision = "bfloat16" if self.half_precision else "float32"
        return f"a CPU ({self.processor}, {precision})" if self.device == "cpu" else self.device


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

    @property
    def is_current(self) -> bool:
        """Whether its settings still train this way. A run in which nobody survived used to stop short."""
        return self.algorithm == ALGORITHM_VERSION and not (self.rounds and self.rounds[-1].stages)

    @property
    def is_of_committed_code(self) -> bool:
        """Whether anyone can repeat it from its commit."""
        commit, settings = self.environment.commit, self.settings
        own_code = settings.edited_code or settings.custom_method or settings.custom_filters
        return not (own_code or commit.endswith("+") or commit == "unknown")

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
        if not isinstance(content, dict) or "format" not in content:
            raise ValueError("it names no format")
        check_format(path, content["format"], *FORMAT)
        return Record.model_validate(content)
    except (OSError, ValueError) as error:
        kind = DamagedFile if isinstance(error, ValueError) else ReliaMatchError
        raise kind(f"{path} is not a readable run record: {str(error).splitlines()[0]}") from error


def intact_record(path: Path) -> Record | None:
    """None if the file is absent or damaged. A damaged one is set aside, so that its run counts as missing."""
    try:
        return read_record(path) if path.exists() else None
    except DamagedFile:
        set_aside(path)
        return None


def read_records(out: str | Path) -> list[Record]:
    """Every record under a results folder. Hidden files, such as macOS's `._` ones, are not records."""
    return list(filter(None, map(intact_record, sorted(Path(out).glob("*/records/[!.]*.json")))))
