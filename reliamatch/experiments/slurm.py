"""The queue's missing runs as a Slurm job array, through submitit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reliamatch.config import Settings
from reliamatch.errors import ReliaMatchError
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.queue import Queue
from reliamatch.experiments.results import key

MAX_REQUEUES = 100


@dataclass
class Task:
    """Runs that share a first round, one after another."""

    runs: list[Settings]
    asked: Parameters

    def __call__(self) -> None:
        queue = Queue(self.runs, self.asked)
        queue.train(in_process=True)  # Slurm's warning of a time-out would kill a worker process
        queue.check()

    def checkpoint(self) -> Any:
        """submitit calls this before a time-out or a preemption. The runs resume from their own checkpoints."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def submit(queue: Queue, partition: str, minutes: int, gpus: int, options: Mapping[str, str]) -> list[Any]:
    """Returns at once, with submitit's jobs. `options` go to sbatch by their long names."""
    try:
        import submitit
    except ImportError:
        raise ReliaMatchError("Submitting to Slurm needs submitit: pip install submitit") from None

    asked = queue.asked.replace(out=queue.asked.out.resolve(), data=queue.asked.data.resolve())
    families: dict[str, list[Settings]] = {}
    for settings in queue.missing():
        families.setdefault(key(settings.without_filters()), []).append(settings)
    try:
        # Not AutoExecutor, which without Slurm would silently start every job at once on this machine.
        executor = submitit.SlurmExecutor(asked.out / "slurm", max_num_timeout=MAX_REQUEUES)
        executor.update_parameters(
            job_name="reliamatch",
            partition=partition,
            time=minutes,
            signal_delay_s=min(90, 15 * minutes),
            additional_parameters={"requeue": True, **options},
            **({"gpus_per_node": gpus} if gpus else {}),
        )
        return executor.submit_array([Task(runs, asked) for runs in families.values()])
    except (RuntimeError, OSError) as error:
        raise ReliaMatchError(f"Slurm did not take the jobs: {' '.join(str(error).split())}") from error
