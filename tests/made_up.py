"""Records that no training produced, so that tables can be tested against numbers worked out by hand."""

from reliamatch.config import ALGORITHM_VERSION
from reliamatch.experiments.records import CurvePoint, Environment, Record, RoundRecord, Stage
from reliamatch.experiments.results import key

STAGES = [
    Stage(name="pool", kept=[60, 40], correct=[45, 25]),
    Stage(name="similarity", kept=[50, 30], correct=[42, 22]),
    Stage(name="confidence", kept=[40, 10], correct=[38, 9]),
]


def record(settings, error, device="cpu", seconds=60.0, **fields):
    ends = [settings.images * number // settings.rounds for number in range(1, settings.rounds + 1)]
    rounds = [
        RoundRecord(
            number=number,
            labeled=settings.labels,
            images_trained=images,
            validation_error=50 / number,
            thresholds={},
            stages=STAGES if number < settings.rounds else [],
            aligned=False,
        )
        for number, images in enumerate(ends, 1)
    ]
    curve = [
        CurvePoint(round=past.number, images=past.images_trained, seconds=seconds, loss=1, validation_error=20)
        for past in rounds
    ]
    machine = {"processor": "abacus", "threads": 2, "versions": {}, "commit": "0123456789"}
    environment = Environment(device=device, half_precision=False, compiled=False, graph_replayed=False, **machine)
    values = {
        "id": key(settings),
        "algorithm": ALGORITHM_VERSION,
        "fingerprint": "",
        "classes": ["cat", "dog"],
        "validation_error": 20,
        "best_round": 1,
        "stopped": "last round",
        "images_trained": settings.images,
        "seconds_by_activity": {},
        "peak_memory_mib": {},
        "finished": "2027-01-01T00:00:00+00:00",
    }
    described = {"settings": settings, "environment": environment, "rounds": rounds, "curve": curve}
    return Record(test_error=error, seconds=seconds, **values | described | fields)
